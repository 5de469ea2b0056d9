"""Takes a run out of the queue without losing a step. condor_rm alone would delete the spool."""

import itertools
import shutil
import time
from pathlib import Path

from htctune.access import condor
from htctune.access.runs import RunView, account_of, last_event, queue_if_reachable, run_names, runs_of_sweep
from htctune.access.shares import Plan
from htctune.access.status import how_to_go_on
from htctune.access.study import dag, watch
from htctune.access.study.plan import Study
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
    elif not (run.event and _leave_the_queue([run.name])):
        if (job := queue_if_reachable().get(run.name)) and not job.ad:
            raise UserError(f"{run.name} waits to become job {job.id}. Stop it once it has, or stop its whole sweep.")
        print(f"{run.name} is not in the queue, so there is nothing to stop.")
        return

    account = account_of(run.name)
    study = Study.read(run.member.sweep) if run.member else None
    if account.record and account.record.state == "finished":
        print(f"{run.name} has finished.")
    elif study and watch.is_at_work(study):
        print(f"{run.name} has stopped, and the study {study.name} goes on without its setting.")
    elif account.record and account.checkpoints:
        print(f"{run.name} has stopped at step {account.checkpoints[0].step}. {how_to_go_on(account.record)}.")
    else:
        print(f"{run.name} has stopped. It had saved no step yet.")


def stop_sweep(name: str) -> None:
    """A study's DAGMan is held first, so that it submits no more, and removed last, since its jobs go with it."""
    managers = [job for job, study in condor.jobs_here(dag.MARK).items() if study == name]
    for job in managers:
        condor.act("Hold", job, STOP_REASON)
    nodes = condor.jobs_here("DAGManJobId") if managers else {}
    of_stages = [job for job, parent in nodes.items() if f"{parent}.0" in managers]
    for job in of_stages:
        condor.act("Hold", job, STOP_REASON)

    study, members = Study.read(name), runs_of_sweep(name)
    had_jobs = _stop_together([run for run in run_names() if run in members or (study and study.has_run(run))])
    for job in [*of_stages, *managers]:
        condor.act("Remove", job, STOP_REASON)
    while study and managers and dag.is_queued(study):
        time.sleep(WATCH_SECONDS)
    if had_jobs or managers:
        print(f"{name} has stopped, and its runs are saved. {watch.GO_ON}")
    else:
        print(f"{name} is not in the queue, so there is nothing to stop.")


def stop_prediction(plan: Plan) -> None:
    if _stop_together(list(plan.rows)):
        print(f"{plan.name} has stopped, and its rows are saved. The same `htctune predict` goes on from there.")
    else:
        print(f"{plan.name} is not in the queue, so there is nothing to stop.")


def _stop_together(runs: list[str]) -> bool:
    """Returns whether any was queued. A factory is held first, or it would make a new job for each that leaves."""
    factories = {cluster: all_runs for cluster, all_runs in condor.factories_here().items() if {*all_runs} & {*runs}}
    for cluster in factories:
        condor.act("Hold", cluster, STOP_REASON)
    had_jobs = _leave_the_queue([*runs, *itertools.chain(*factories.values())])
    for cluster in factories:
        condor.act("Remove", cluster, STOP_REASON)
    return had_jobs or bool(factories)


def _leave_the_queue(runs: list[str]) -> bool:
    """Returns whether they had any job. condor_submit lets a run be queued twice."""
    events = [(run, last_event(run, job)) for job, run in condor.jobs_here().items() if run in runs]
    jobs = [(run, event) for run, event in events if event and event.is_queued]
    never_ran = {job for job, code in condor.jobs_here("HoldReasonCode").items() if code == condor.SUBMITTED_ON_HOLD}
    for job in (event.job_id for _, event in jobs if event.state != "held" and event.job_id not in never_ran):
        condor.act("Hold", job, STOP_REASON)  # which a running job meets as an eviction
        print(f"Waiting for job {job} to save and leave its slot. That can take up to ten minutes.", flush=True)
    for run, event in jobs:
        if event.job_id in never_ran or _wait_for(run, event.job_id, "held", "done", "removed") == "held":
            _remove(run, event.job_id)
    return bool(jobs)


def _remove(name: str, job: str) -> None:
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
