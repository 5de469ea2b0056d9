"""Takes a run out of the queue without losing a step. condor_rm alone would delete the spool."""

import shutil
import time
from pathlib import Path

from htctune.access import condor
from htctune.access.runs import JobEvent, RunView, account_of, last_event
from htctune.access.status import how_to_go_on
from htctune.errors import UserError
from htctune.storage.archive import files_in
from htctune.storage.store import earlier_log, run_folder

WATCH_SECONDS = 0.5
CHECKPOINTS_KEPT = 2
STOP_REASON = "htctune stop"


def stop(run: RunView) -> None:
    if process := run.process():
        process.terminate()
        print(f"Waiting for {run.name} to save.", flush=True)
        while run.process():
            time.sleep(WATCH_SECONDS)
    elif jobs := _jobs_of(run):
        for event in jobs:  # condor_submit lets a run be queued twice
            _leave_the_queue(run.name, event)
    else:
        print(f"{run.name} is not in the queue, so there is nothing to stop.")
        return

    account = account_of(run.name)
    if account.record and account.record.state == "finished":
        print(f"{run.name} has finished.")
    elif account.record and account.checkpoints:
        print(f"{run.name} has stopped at step {account.checkpoints[0].step}. {how_to_go_on(account.record)}.")
    else:
        print(f"{run.name} has stopped. It had saved no step yet.")


def _jobs_of(run: RunView) -> list[JobEvent]:
    """Those that this folder's event log knows, and that the queue still has."""
    events = [last_event(run.name, job) for job in condor.job_ids(run.name)] if run.event else []
    return [event for event in events if event and event.is_queued]


def _leave_the_queue(name: str, event: JobEvent) -> None:
    job = event.job_id
    if event.state != "held":
        condor.act("Hold", job, STOP_REASON)  # which a running job meets as an eviction
        print(f"Waiting for job {job} to save and leave its slot. That can take up to ten minutes.", flush=True)
        if _wait_for(name, job, "held", "done", "removed") != "held":
            return
    try:
        _bring_home(condor.spool_folder(job), name)
    except OSError as error:
        raise UserError(
            f"Cannot copy the run from the spool to {run_folder(name)}: {error.strerror}. Job {job} stays held, "
            "and nothing is lost. Make room, and stop it again."
        ) from None
    condor.act("Remove", job, STOP_REASON)
    _wait_for(name, job, "removed")


def _wait_for(name: str, job: str, *states: str) -> str:
    """HTCondor logs a hold only once the job's files have reached the spool."""
    while not ((event := last_event(name, job)) and event.state in states):
        time.sleep(WATCH_SECONDS)
    return event.state


def _bring_home(spool: Path, name: str) -> None:
    home = run_folder(name)
    if spool.exists():
        list(spool.iterdir())  # raises if the spool is closed to this user, where a search would just find nothing
    for relative, source in files_in(spool / home).items():
        target = home / relative
        is_newer = not target.exists() or source.stat().st_mtime > target.stat().st_mtime
        # A model comes home only with the end of its job, and a kill may have left drafts.
        if is_newer and not relative.startswith((".", "model")):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, draft := target.with_name(f".{target.name}.part"))
            draft.replace(target)
    with earlier_log(name).open("ab") as log:
        for output in (spool / "_condor_stdout", spool / "_condor_stderr"):
            log.write(output.read_bytes() if output.exists() else b"")

    # The folder travels with the next job, so it must not grow with each stop.
    at_home = [found.path for found in account_of(name).checkpoints if found.path.parent == home.absolute()]
    for outdated in at_home[CHECKPOINTS_KEPT:]:
        outdated.unlink()
