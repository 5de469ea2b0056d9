"""A run that pauses frees its slot, has a score to be judged by, and ends as if it had never paused."""

import json

import pytest

from tests.cli.test_command import htctune
from tests.harness import EVALUATION, TWO, At, Job, events
from tests.resume.test_resume import FULL_DISK, WRITE, job_ad


def assert_paused(process, step):
    record = process.record
    assert (record["state"], record["checkpoint_step"], record["evaluation"]["step"]) == ("paused", step, step)
    assert not (process.results / "model").exists()
    return record["evaluation"]


@pytest.mark.parametrize("staging", [True, False], ids=["staging", "spool"])
def test_pauses_within_and_between_epochs_change_nothing(tmp_path, classify, unbroken, staging):
    job = Job(tmp_path, classify, staging)
    scores = {step: assert_paused(job.finish(f"--pause_at_step {step}"), step) for step in (3, 7, 8)}
    assert scores[7] in events(unbroken.results)
    last = job.finish("--pause_at_step 8")
    assert last.outcome == unbroken.outcome
    starts = [(start["from_step"], start["to_step"], start["reason"]) for start in last.record["starts"]]
    assert starts == [(0, 3, "paused"), (3, 7, "paused"), (7, 8, "paused"), (8, 21, "finished")]


def test_its_score_is_that_steps_and_steers_neither_patience_nor_the_best_model(tmp_path, classify):
    flags = f"{classify} --early_stopping_patience 2 --eval_strategy steps --eval_steps 4"
    job = Job(tmp_path / "paused", flags)
    scores = [assert_paused(job.finish(f"--pause_at_step {step}"), step) for step in (5, 6)]
    assert job.finish().outcome == Job(tmp_path / "unbroken", flags).finish().outcome
    watched = Job(tmp_path / "watched", f"{classify} --eval_strategy steps --eval_steps 1").finish()
    assert all(score in events(watched.results) for score in scores)


@pytest.mark.parametrize("step", [3, 7])
def test_an_eviction_at_the_pause_does_not_cancel_it(job, unbroken, step):
    job.evict_at(step, f"--pause_at_step {step}")
    job.start(f"--pause_at_step {step}", At(EVALUATION, 1)).wait(143)
    assert_paused(job.finish(f"--pause_at_step {step}"), step)
    assert job.finish().outcome == unbroken.outcome


def test_a_share_of_the_run_is_a_step_too(job, unbroken):
    job.evict_at(2, "--pause_at_step 0.3")
    assert_paused(job.finish("--pause_at_step 0.3"), 6)
    assert job.finish("--pause_at_step 0.3").outcome == unbroken.outcome


@pytest.mark.parametrize("step", ["0", "-1", "2.5"])
def test_what_is_neither_is_refused(job, step):
    assert "or a fraction of the run" in job.start(f"--pause_at_step={step}").wait(2).output


def test_only_a_new_job_goes_on(job, tmp_path):
    for _ in range(2):
        assert_paused(job.finish("--pause_at_step 3", **job_ad(tmp_path, "1.0")), 3)
    assert job.finish("--pause_at_step 3", **job_ad(tmp_path, "2.0")).record["state"] == "finished"


def test_at_the_last_step_it_finishes(job, unbroken):
    assert job.finish("--pause_at_step 21").outcome == unbroken.outcome


def test_it_does_not_pause_without_a_checkpoint(job):
    process = job.start("--pause_at_step 3", At(WRITE, range(1, 9), FULL_DISK)).wait(75)
    assert "cannot pause there" in process.output and process.record["state"] == "failed"


def test_two_processes_pause_together(job):
    assert_paused(job.finish("--pause_at_step 3", **TWO), 3)


def test_status_and_report_show_it(tmp_path, classify):
    paused = Job(tmp_path, classify, staging=False).finish("--pause_at_step 9")
    assert "has saved step 9. `htctune submit run` goes on" in htctune(paused.folder, "status")
    (row,) = json.loads(htctune(paused.folder, "report", "--format", "json").rpartition("]")[0] + "]")
    assert (row["state"], row["eval_loss"]) == ("paused", paused.record["evaluation"]["eval_loss"])
    assert f"At the pause: eval_loss {row['eval_loss']:.4f}" in paused.output


def test_an_export_does_not_get_the_score_of_an_earlier_step(kit):
    flags = "--model_name_or_path data/model --eval_strategy steps --eval_steps 5 --pause_at_step 9".split()
    htctune(kit, "submit", "run", "--local", "--no-check", *flags)
    htctune(kit, "export", "run", "--local")
    rows = json.loads(htctune(kit, "report", "--format", "json"))
    assert [(row["run"], row["eval_loss"] is None) for row in rows] == [("run", False), ("run-step-9", True)]
