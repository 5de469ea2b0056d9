"""Signals, the clock, exit codes and the store serve a script that has no Trainer."""

import json
import shutil
import signal
from collections import Counter

import pytest

from tests.harness import KIT, At, Job

SCRIPT = KIT / "tests/word_count.py"
STEP = "htctune.job.job:BaseJob.end_step"
WORDS = Counter((KIT / "data/sample.csv").read_text().lower().split())


def send_data(folder):
    shutil.copytree(KIT / "data", folder / "data", dirs_exist_ok=True)


def assert_counted_once(process):
    assert json.loads((process.results / "counts.json").read_text()) == WORDS
    assert (process.record["state"], process.record["metrics"]) == ("finished", {"eval_words": WORDS.total()})


@pytest.mark.parametrize("staging", [True, False])
def test_each_step_counts_once_through_evictions_and_kills(tmp_path, staging):
    job = Job(tmp_path, staging=staging, script=SCRIPT)
    assert job.start("", At(STEP, 10), prepare=send_data).wait(143).record["checkpoint_step"] == 10
    job.start("", At(STEP, 5, signal.SIGKILL), prepare=send_data).wait(-signal.SIGKILL)
    assert job.start("", At(STEP, 7, signal.SIGINT), prepare=send_data).wait(130).record["checkpoint_step"] == 17
    last = job.finish(prepare=send_data)
    assert last.record["starts"][-1]["from_step"] == 17
    assert_counted_once(last)
    assert_counted_once(job.finish("", At(STEP, 1, RuntimeError("a step")), prepare=send_data))


def test_the_clock_spools_and_other_input_is_refused(tmp_path):
    job = Job(tmp_path, staging=False, script=SCRIPT, _CONDOR_SCRATCH_DIR=str(tmp_path))
    process = job.start("--checkpoint_minutes 0", prepare=send_data).wait(85)
    assert "checkpoint-1.tar" in job.items()
    (process.folder / "data/sample.csv").write_text("one line")
    assert "lines: was 121, is now 1" in job.start().wait(2).output


def test_it_runs_with_neither_transformers_nor_torch(tmp_path):
    script = tmp_path / "script.py"
    absent = dict.fromkeys(["transformers", "torch", "yaml", "safetensors", "regex", "numpy", "psutil"])
    script.write_text(f"import sys\nsys.modules.update({absent})\n{SCRIPT.read_text()}")
    assert_counted_once(Job(tmp_path, script=script).finish(prepare=send_data, through_run_sh=True))


def test_it_pauses_and_goes_on(tmp_path):
    job = Job(tmp_path, "--pause_at_step 10", script=SCRIPT)
    record = job.finish(prepare=send_data).record
    assert (record["state"], record["checkpoint_step"]) == ("paused", 10)
    assert_counted_once(job.finish(prepare=send_data))
