"""What each release stored still opens, and its runs go on."""

import json
import shutil
import tarfile

import pytest
import torch
from safetensors.torch import load_file

from tests.cli.test_command import htctune
from tests.harness import KIT, At, Job, events, read_record
from tests.lives import Queue
from tests.pool import copy_kit
from tests.predict.rows import predictions
from tests.released import make_format_2
from tests.released.make import ARCHIVE, FLAGS


def unpack(folder, path=ARCHIVE):
    with tarfile.open(path) as archive:
        archive.extractall(folder)
    return folder


def upgraded(kit):
    shutil.copy(KIT / "train.py", kit)
    return kit


@pytest.fixture
def old(tmp_path):
    """Today's kit, with that release's submit file and examples, and all that it stored."""
    return upgraded(unpack(copy_kit(tmp_path / "sandbox")))


def assert_is_like_the_finished_run(results, finished):
    """Another processor rounds differently. Other rows, or another order, would give quite other numbers."""
    weights, expected = (load_file(folder / "model/model.safetensors") for folder in (results, finished))
    noise = [name for name in expected if name.endswith("key.bias")]  # its gradient is only rounding
    for name in expected.keys() - noise:
        torch.testing.assert_close(weights[name], expected[name], atol=0.02, rtol=0)
    assert [event["step"] for event in events(results)] == [event["step"] for event in events(finished)]


@pytest.mark.parametrize(("run", "staging"), [("spooled", ""), ("staged", "staging")])
def test_an_unfinished_run_goes_on(old, tmp_path, run, staging):
    before = read_record(old / staging / "results" / run)
    job = Job(tmp_path, FLAGS, False, run, old / "train.py", STAGING_DIR=staging)
    hooks = (
        [At("htctune.data.tokenization:Tokenization.tokenize", 1, RuntimeError("tokenized again"))] if staging else []
    )
    process = job.finish("", *hooks, At("htctune.data.splits.hold_out:hold_out", 1, RuntimeError("split anew")))
    assert process.record["rules"] == 1
    first, second = process.record["starts"]
    assert 0 < first["to_step"] == second["from_step"] == before["checkpoint_step"]
    assert (process.record["id"], first["versions"]) == (before["id"], before["versions"])
    assert_is_like_the_finished_run(process.results, old / "results/finished")


def test_a_finished_run_delivers_again_and_is_protected(old, tmp_path):
    weights = (old / "results/finished/model/model.safetensors").read_bytes()
    job = Job(tmp_path, FLAGS, False, "finished", old / "train.py")
    assert len(job.finish().record["starts"]) == 1
    (job.store / "checkpoint-140.tar").unlink()
    assert "seed: was the default" in job.start("--seed 1").wait(2).output
    assert (job.store / "model/model.safetensors").read_bytes() == weights


def test_its_train_py_is_told_how_to_upgrade(old):
    output = htctune(unpack(old), "check", "image=run.sh", code=2)
    assert "train.py, line 12: the kit has no htctune.flags" in output and "CHANGELOG.md" in output
    shutil.rmtree(old / "htctune/api")
    assert "htctune init --upgrade" in htctune(old, "check", "image=run.sh", code=2, PYTHONSAFEPATH="1")


def test_its_example_goes_on(old, tmp_path):
    process = Job(tmp_path, "", False, "stripes", old / "examples/image_classification.py").finish()
    assert process.record["starts"][1]["from_step"] >= 10 and process.record["metrics"]["eval_accuracy"] > 0.9


def test_its_pack_opens(old, tmp_path):
    shutil.rmtree(old / "data")
    process = Job(tmp_path, FLAGS, False, "packed", old / "train.py", HF_HOME=str(tmp_path)).finish(through_run_sh=True)
    data = read_record(old / "results/finished")["data"]
    assert process.record["data"]["labels"] == data["labels"]  # a new run has new defaults, and so other weights
    assert process.record["data"]["train"].items() >= data["train"].items()


def test_the_commands_read_it_all(old):
    rows = json.loads(htctune(old, "report", "--format", "json"))
    states = {row["run"].partition("-")[0]: row["state"] for row in rows}
    assert len(rows) == 5
    assert states == {"finished": "finished", "sweep": "finished", "spooled": "stopped", "stripes": "stopped"}
    assert "spooled has saved step" in htctune(old, "status")
    assert "2 runs, of which 2 are finished" in htctune(old, "sweep", "sweep.yaml", "--dry-run", "--no-check")
    assert "Finished at step" in htctune(old, "export", "spooled", "--local")
    htctune(old, "clean")
    assert {path.parent.name for path in old.glob("results/*/checkpoint-*")} == {"spooled", "stripes"}


def test_its_train_sub_submits_todays_package(desk):
    upgraded(unpack(desk.folder))
    desk.submit("spooled", f"args={FLAGS}")
    desk.wait_for("spooled", "Job terminated.")
    assert_is_like_the_finished_run(desk.results("spooled"), desk.results("finished"))


@pytest.fixture
def second(tmp_path, bert):
    """Today's kit, with all that the second format stored."""
    queue = Queue(tmp_path, bert)
    shutil.rmtree(queue.home / "data/model")
    unpack(queue.home, make_format_2.ARCHIVE)
    return queue


def test_runs_of_the_second_format_go_on_by_their_names_and_are_cleaned(second):
    results, send = second.home / "results", "pool=local image=run.sh --no-check"
    weights = (results / "finished/model/model.safetensors").read_bytes()
    second.htctune(f"submit paused {send}"), second.htctune(f"submit finished {send}")
    assert [process.code for process in second.drain()] == [0, 0]
    assert_is_like_the_finished_run(results / "paused", results / "finished")
    assert (results / "finished/model/model.safetensors").read_bytes() == weights
    assert "test_accuracy" in read_record(results / "finished")["metrics"]
    # One file says whether the Hub was on, and the card now lists the defaults. With no checksums, the old ones stay.
    assert {path.name for path in results.glob(".replaced/*/model/*")} <= {"tokenizer_config.json", "README.md"}
    second.htctune("clean")
    assert [read_record(path.parent)["state"] for path in results.glob("*/checkpoint-*")] == ["paused"]


def test_predictions_and_a_study_of_the_second_format_go_on(second):
    results, send = second.home / "results", "--jobs 2 pool=local image=run.sh --no-check"
    status = second.htctune("status")
    assert "whole is whole" in status and "half is not whole yet" in status
    assert "whole is whole" in second.htctune(f"predict finished corpus.csv run=whole {send}")
    assert "of which 1 are finished" in second.htctune(f"predict finished corpus.csv run=half {send}")
    second.drain()
    assert "half is whole" in second.htctune("status")
    assert [row["id"] for row in predictions(results / "half")] == [row["id"] for row in predictions(results / "whole")]

    chosen = status.partition("It chose ")[2].partition(",")[0]
    assert f"It chose {chosen}," in second.htctune("sweep s.yaml pool=local --no-check") and not second.runs
    assert f"Submitted {chosen}-predict-" in second.htctune(f"predict s corpus.csv {send}")


def test_a_run_that_joins_a_sweep_of_the_second_format_gets_its_split_and_defaults(second):
    old = {path.parent.name for path in second.home.glob("results/s-*/run.json")}
    shutil.rmtree(second.home / "results/studies")
    grid = make_format_2.STUDY.replace("halving: 2\n", "").replace("1e-2]", "1e-2, 1e-4]")
    (second.home / "s.yaml").write_text(grid)
    second.htctune("sweep s.yaml pool=local image=run.sh --no-check")
    second.drain()
    (new,) = (read_record(path) for path in second.home.glob("results/s-*") if path.name not in old)
    assert (new["rules"], new["defaults"]["fit_head"], new["state"]) == (2, False, "finished")
