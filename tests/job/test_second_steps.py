"""Submitting again, reusing a name, moving the store, a changed script and a full disk, without a pool."""

import errno
import functools
import json
import resource
import shutil
import signal

import pytest

from tests.cli.test_command import htctune
from tests.harness import EVALUATION, KIT, STEP, At, Job
from tests.resume.test_resume import job_ad, keep_prepared_data, snapshot

KEEP_PREPARED = At("htctune.job.run:Run.once", 1, keep_prepared_data)


@pytest.fixture
def home(tmp_path, classify):
    """A run in one folder, as on a laptop."""
    return Job(tmp_path, classify, staging=False)


@pytest.mark.parametrize("flags", ["--label_column typo", "--label_column typo --start_over", "--seed 1"])
def test_a_failed_start_touches_nothing(home, tmp_path, flags):
    home.finish()
    before = snapshot(home.store)
    home.start(flags, STAGING_DIR=str(tmp_path / "staging")).wait(2)
    home.start(flags).wait(2)
    assert snapshot(home.store) == before


def test_a_finished_run_is_protected_without_its_checkpoints_and_even_its_record(home):
    home.evict_at(3)
    early = (home.store / "checkpoint-3.tar").read_bytes()
    home.finish()
    model = snapshot(home.store / "model")
    (home.store / "checkpoint-21.tar").unlink()
    (home.store / "checkpoint-3.tar").write_bytes(early)  # as HTCondor leaves one at home
    assert "nothing left to train" in home.start().wait(2).output
    (home.store / "checkpoint-3.tar").unlink()
    assert "seed: was the default" in home.start("--seed 1").wait(2).output
    (home.store / "run.json").write_text("")
    assert "the model of another run" in home.start("--seed 1").wait(2).output
    assert snapshot(home.store / "model") == model


def test_start_over_keeps_the_earlier_model(home, unbroken):
    first = home.finish("--seed 1")
    weights = (first.results / "model/model.safetensors").read_bytes()
    assert home.finish("--start_over").outcome == unbroken.outcome
    (aside,) = first.folder.glob("results/.replaced/run-*")
    assert (aside / "model/model.safetensors").read_bytes() == weights
    assert json.loads((aside / "run.json").read_text())["settings"]["seed"] == 1


def test_a_run_moves_to_staging_and_back(home, tmp_path, unbroken):
    home.evict_at(4)
    staged = home.start("", At(STEP, 4), STAGING_DIR=str(tmp_path / "staging")).wait(143)
    last = home.finish()
    assert "Resuming from step 4" in staged.output and "Resuming from step 8" in last.output
    assert last.outcome == unbroken.outcome and len(last.record["starts"]) == 3


def test_a_checkpoint_that_is_copied_in_is_used_or_kept(job, tmp_path, classify, unbroken):
    same, other = Job(tmp_path / "same", classify), Job(tmp_path / "other", f"{classify} --seed 1")
    job.evict_at(2), same.evict_at(9), other.evict_at(12)
    job.evict_at(1)
    for source in (same.store / "checkpoint-9.tar", other.store / "checkpoint-12.tar"):
        shutil.copy(source, job.store)
    last = job.finish()
    assert "Resuming from step 9" in last.output and last.outcome == unbroken.outcome
    (kept,) = job.store.glob("other-*")
    assert kept.read_bytes() == (other.store / "checkpoint-12.tar").read_bytes()


def test_prepared_data_follows_the_data_and_the_script(job, tmp_path):
    rows = (KIT / "data/sample.csv").read_text().splitlines(True)
    job.script = shutil.copy(KIT / "train.py", tmp_path)
    data, ad = tmp_path / "rows.csv", job_ad(tmp_path, "1.0")

    def start():
        return job.start(f"--train_file {data}", KEEP_PREPARED, At(STEP, 1, signal.SIGKILL), **ad).wait(-9).output

    data.write_text("".join(rows))
    assert "120 rows" in start() and "Using the prepared data" in start()
    data.write_text("".join(rows[:61]))
    assert "Train data: 60 rows" in start()
    (tmp_path / "train.py").write_text((KIT / "train.py").read_text() + "# edited\n")
    assert "Using the prepared data" not in start()


def test_a_changed_script_or_library_is_named_and_recorded(job, tmp_path):
    job.script = shutil.copy(KIT / "train.py", tmp_path)
    job.evict_at(2)
    assert "Since the last start" not in job.evict_at(2).output
    (tmp_path / "train.py").write_text((KIT / "train.py").read_text() + "# edited\n")
    record = json.loads((job.store / "run.json").read_text())
    record["starts"][-1]["versions"]["peft"] = "0.1"
    (job.store / "run.json").write_text(json.dumps(record))
    last = job.finish()
    assert "Since the last start, train.py has changed, and peft went from 0.1 to" in last.output
    first, second, third = last.record["starts"]
    assert first["script"] == second["script"] != third["script"] and second["versions"] != third["versions"]


@pytest.mark.parametrize("optimizer", ["SGD(model.parameters())", "AdamW(model.classifier.parameters())"])
def test_another_optimizer_is_refused_by_name(job, tmp_path, optimizer):
    job.evict_at(2)
    edit = f"task=task, optimizers=(__import__('torch').optim.{optimizer}, None),"
    job.script = tmp_path / "train.py"
    job.script.write_text((KIT / "train.py").read_text().replace("task=task,", edit))
    output = job.start().wait(2).output
    assert "optimizer is not the one that the script now makes" in output and "Traceback" not in output


def limit_files(size, *_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def disk_is_full(first_step, last_step, room):
    full, free = functools.partial(limit_files, room), functools.partial(limit_files, resource.RLIM_INFINITY)
    return At(STEP, first_step, full), At(STEP, last_step, free)


@pytest.mark.parametrize("last_step", [12, 21], ids=["for a while", "until the end"])
def test_metrics_catch_up_after_a_full_disk(job, unbroken, last_step):
    assert job.finish("", *disk_is_full(3, last_step, room=200)).outcome == unbroken.outcome


def test_the_best_weights_outlast_a_full_disk(tmp_path, classify):
    flags = f"{classify} --num_train_epochs 40 --eval_steps 4 --early_stopping_patience 3"
    whole = Job(tmp_path / "whole", flags).finish()
    job, best = Job(tmp_path / "full", flags), whole.record["best_step"]
    first = job.start("", *disk_is_full(1, best + 2, room=50_000), At(STEP, best + 3)).wait(143)
    assert "they stay in memory" in first.output and job.finish().outcome == whole.outcome


def fail_in_scratch(claim, path):
    if "/staging/" not in str(path):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_scratch_disk_at_the_start_is_the_machines_fault(job):
    output = job.start("", At("htctune.storage.claim:Claim.replacing", range(99), fail_in_scratch)).wait(75).output
    assert "this machine's disk" in output and "staging=" not in output


def test_a_run_that_never_gets_through_its_evaluation_says_so(home):
    home.evict_at(7)
    outputs = [home.start("", At(EVALUATION, 1)).wait(143).output for _ in range(4)]
    assert ["no progress from step 7" in output for output in outputs] == [False, False, False, True]
    assert "before one evaluation does" in outputs[-1]


def delete_the_store(reporter, *_):
    shutil.rmtree(reporter.job.run.store.folder)


def test_a_deleted_staging_folder_is_made_again(job, unbroken):
    first = job.start("", At(STEP, 3, delete_the_store), At(STEP, 5)).wait(143)
    assert "was deleted, and the earlier checkpoints with it" in first.output
    last = job.finish()
    assert "Resuming from step 5" in last.output and last.outcome == unbroken.outcome


def test_a_pack_is_known_by_its_content(kit, tmp_path):
    rows = (KIT / "data/sample.csv").read_text().splitlines(True)
    flags = ["--model_name_or_path", "data/model", "--train_file", "mine.csv"]
    packs = []
    for count in (121, 61):
        (kit / "mine.csv").write_text("".join(rows[:count]))
        packs.append(kit / htctune(kit, "pack", *flags).rpartition("inputs=")[2].strip())
    assert "has changed since" in htctune(kit, "check", *flags, "image=run.sh", f"inputs={packs[0].name}", code=2)

    def job_with(name, *sent):
        send = lambda folder: [shutil.copy(pack, folder / f"htctune-pack-{n}.tar") for n, pack in enumerate(sent)]  # noqa: E731
        job = Job(tmp_path / name, " ".join(flags), HF_HOME=str(tmp_path / "cache"))
        return job.start("--max_steps 1", prepare=send, through_run_sh=True)

    assert "120 rows" in job_with("first", packs[0]).wait().output
    assert "Train data: 60 rows" in job_with("second", packs[1]).wait().output  # under the same name
    assert "Keep only the one you mean" in job_with("both", *packs).wait(2).output
