"""A job saves and leaves before its slot's time is up. The times come from its ad, as on a pool."""

import signal
import time

import pytest

from htctune.job.machine.deadline import Deadline
from tests.harness import EVALUATION, STEP, At, Job


def slot_with(folder, save_time, deadline):
    now = int(time.time())
    (folder / "ad").write_text(f'HtctuneDeadline = "{now + deadline}"\nHtctuneSaveTime = "{now + save_time}"\n')
    return {"_CONDOR_JOB_AD": str(folder / "ad"), "_CONDOR_SCRATCH_DIR": str(folder)}


def time_is_up(*_):
    Deadline.is_near = lambda *_, **__: True


def wait_briefly(*_):
    from htctune.job import process

    process.EVICTION_WAIT_SECONDS = 0


@pytest.mark.parametrize("moment", [At(STEP, 5, time_is_up), At(EVALUATION, 1, time_is_up)], ids=["step", "evaluation"])
def test_the_deadline_costs_no_step(job, unbroken, moment):
    (first,) = job.start("", moment).wait(85).record["starts"]
    last = job.finish()
    assert first["reason"] == "time limit" and 0 < first["to_step"] == last.record["starts"][1]["from_step"]
    assert last.outcome == unbroken.outcome


def test_a_slot_that_is_late_from_the_start_gains_a_step_and_its_restart_only_waits(job, tmp_path):
    slot = slot_with(tmp_path, save_time=-1, deadline=1000)
    assert job.start(**slot).wait(85).record["checkpoint_step"] == 1
    restart = job.start("", At("htctune.job.process:Process._wait_for_eviction", 1, signal.SIGTERM), **slot).wait(143)
    reminder = job.start("", At("htctune.job.process:Process._wait_for_eviction", 1, wait_briefly), **slot).wait(85)
    assert "Resuming" not in restart.output + reminder.output


def test_all_processes_leave_when_one_sees_the_deadline(tmp_path, classify):
    job = Job(tmp_path, classify, staging=False)
    first, _ = job.run_ranks(
        2, "", At("htctune.job.checkpoints.saver:Checkpoints.poll", 3, time_is_up), only_in=1, expected=85
    )
    assert (first.record["starts"][0]["reason"], first.record["checkpoint_step"]) == ("time limit", 3)


def test_a_long_save_begins_sooner_and_is_remembered_after_a_restart(tmp_path, monkeypatch):
    for name, value in slot_with(tmp_path, save_time=1800, deadline=3600).items():
        monkeypatch.setenv(name, value)
    deadline = Deadline()
    deadline.note_save(1200)
    assert not deadline.is_near() and not deadline.is_near(saves_before=1) and not deadline.is_restart
    deadline.note_save(1500)
    assert not deadline.is_near() and deadline.is_near(saves_before=1)
    deadline.note_save(2500)
    deadline.pass_on()
    assert Deadline().is_near() and Deadline().is_restart


def test_a_timed_checkpoint_is_measured(classify, tmp_path):
    job = Job(tmp_path, f"{classify} --checkpoint_minutes 0", staging=False)
    slow = At("htctune.storage.store:Store.publish", 1, _take_a_second)
    job.start("", slow, **slot_with(tmp_path, save_time=1800, deadline=3600)).wait(85)
    assert float((tmp_path / ".htctune-longest-save").read_text()) >= 1


def _take_a_second(*_):
    time.sleep(1)
