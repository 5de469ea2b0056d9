"""Takes a run out of the queue without losing a step. condor_rm alone would delete the spool."""

import itertools
import shutil
import time
from dataclasses import replace
from pathlib import Path

from htctune.cli.pool import condor
from htctune.cli.runs.status import how_to_go_on
from htctune.cli.runs.views import (
    STOP_REASON,
    RunView,
    inventory_of,
    last_event,
    queue_if_reachable,
    run_names,
    runs_of_sweep,
    view_of,
)
from htctune.cli.spread.shard_plan import ShardPlan
from htctune.cli.study import dag, watch
from htctune.cli.study.study_plan import Study
from htctune.errors import UserError
from htctune.storage import arrivals
from htctune.storage.archive import files_in, fingerprint, is_sound
from htctune.storage.record import RECORD_FILE
from htctune.storage.replacing import REPLACED, WRITTEN_FILE, Replacer, drafting, write_whole
from htctune.storage.store import MODEL, Store, earlier_log, is_bookkeeping, run_folder

WATCH_SECONDS = 0.5
CHECKPOINTS_KEPT = 2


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

    inventory = inventory_of(run.name)
    study = Study.read(run.membership.sweep) if run.membership else None
    if view_of(run.name, None, None).state == "finished":
        print(f"{run.name} has finished, and is out of the queue.")
    elif study and watch.is_at_work(study):
        print(f"{run.name} has stopped, and the study {study.name} goes on without its setting.")
    elif inventory.record and inventory.checkpoints:
        print(f"{run.name} has stopped at step {inventory.checkpoints[0].step}. {how_to_go_on(inventory.record)}.")
    else:
        print(f"{run.name} has stopped. It had saved no step yet.")


def stop_sweep(name: str) -> None:
    """Stops all of a sweep's jobs.

    A study's DAGMan is held first, so that it submits no more, and removed last, since its jobs go with it.
    """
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


def stop_prediction(plan: ShardPlan) -> None:
    if _stop_together(list(plan.rows)):
        print(f"{plan.name} has stopped. `htctune submit {plan.name}` goes on from the rows that are saved.")
    else:
        print(f"{plan.name} is not in the queue, so there is nothing to stop.")


def _stop_together(runs: list[str]) -> bool:
    """Stops the runs, and returns whether any was queued.

    A factory is held first, or it would make a new job for each that leaves.
    """
    factories = {cluster: all_runs for cluster, all_runs in condor.factories_here().items() if {*all_runs} & {*runs}}
    for cluster in factories:
        condor.act("Hold", cluster, STOP_REASON)
    had_jobs = _leave_the_queue([*runs, *itertools.chain(*factories.values())])
    for cluster in factories:
        condor.act("Remove", cluster, STOP_REASON)
    return had_jobs or bool(factories)


def _leave_the_queue(runs: list[str]) -> bool:
    """Takes the runs' jobs out of the queue, and returns whether there were any.

    condor_submit lets a run be queued twice.
    """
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
    """Waits until the job is in one of the states, and returns that state.

    HTCondor logs a hold only once the job's files have reached the spool.
    """
    while not ((event := last_event(name, job)) and event.state in states):
        time.sleep(WATCH_SECONDS)
    return event.state


def _bring_home(spool: Path, name: str) -> None:
    home = run_folder(name)
    if spool.exists():
        list(spool.iterdir())  # raises if the spool is closed to this user, where a search would just find nothing
    for relative, source in files_in(spool / REPLACED).items():
        _copy(source, REPLACED / relative)
    files, sent, replacer = files_in(spool / home), arrivals.checksums(spool / home), Replacer(home)
    is_unsent = files.pop(f"{MODEL}.tar", None)  # it goes to its URL only with the end of a job
    for relative in sorted(files, key=lambda relative: relative == RECORD_FILE):  # the record last, once it is true
        source, target = files[relative], home / relative
        is_newer = not target.exists() or source.stat().st_mtime > target.stat().st_mtime
        if not is_bookkeeping(spool / home, relative):
            if (checksum := fingerprint([source])) != sent.get(relative) and (sent or is_newer):
                replacer.make_room(target, sent.get(relative), checksum)
                _copy(source, target)
        elif is_newer and (relative == WRITTEN_FILE or not relative.startswith(".")):  # a kill may have left drafts
            _copy(source, target)
    with earlier_log(name).open("ab") as log:
        for output in (spool / "_condor_stdout", spool / "_condor_stderr"):
            log.write(output.read_bytes() if output.exists() else b"")

    record = Store(home).read_record()
    if record and record.state == "finished" and is_unsent:
        write_whole(home / RECORD_FILE, replace(record, state="stopped", updated=time.time()).to_json().decode())

    # The folder travels with the next job, so it must not grow with each stop.
    at_home = [found.path for found in inventory_of(name).checkpoints if found.path.parent == home.absolute()]
    if at_home[CHECKPOINTS_KEPT:] and any(map(is_sound, at_home[:CHECKPOINTS_KEPT])):
        for outdated in at_home[CHECKPOINTS_KEPT:]:
            outdated.unlink()


def _copy(source: Path, target: Path) -> None:
    with drafting(target) as draft:
        shutil.copyfile(source, draft)
