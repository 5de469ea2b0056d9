"""Queues a sweep: a plain grid as one cluster, and a study as a DAG."""

from htctune.cli.check.findings import Findings
from htctune.cli.libraries import import_without_torch, use_one_thread
from htctune.cli.pool import condor
from htctune.cli.study import dag, forecast, submit_study
from htctune.cli.study.reuse import has_work_left, name_by_content
from htctune.cli.study.sweep_file import Sweep
from htctune.cli.study.watch import describe
from htctune.cli.submit.sending import queue_for, run_checks, send
from htctune.errors import UserError


def queue_sweep(sweep: Sweep, dry_run: bool, no_check: bool, retry: bool) -> None:
    queue = queue_for(dry_run)
    if not dry_run and sweep.name in condor.jobs_here(dag.MARK).values():
        raise UserError(
            f"A study named {sweep.name} is in the queue already, and goes on as it was submitted. "
            f"To change it: htctune stop {sweep.name}. For a second study, give the file another name."
        )
    use_one_thread()
    import_without_torch()
    name_by_content(sweep.requests, queue)
    if sweep.is_study:
        _in_stages(sweep, dry_run, no_check, retry)
    else:
        _at_once(sweep, queue, dry_run, no_check)


def _at_once(sweep: Sweep, queue: dict[str, condor.QueuedJob], dry_run: bool, no_check: bool) -> None:
    waiting = [request for request in sweep.requests if request.run not in queue and has_work_left(request)]
    findings = run_checks(waiting) if waiting and not no_check else Findings()
    print(f"{len(sweep.requests)} runs, of which {len(sweep.requests) - len(waiting)} are finished or in the queue.")
    if not dry_run:
        submit_study.set_aside(sweep.name)
        sweep.note_members()
    if waiting:
        print(forecast.of_grid(waiting, findings))
        send(waiting, dry_run)


def _in_stages(sweep: Sweep, dry_run: bool, no_check: bool, retry: bool) -> None:
    study = submit_study.study_of(sweep, retry)
    requests = submit_study.runs_to_come(study, sweep)
    findings = run_checks(requests, study=study) if requests and not no_check else Findings()
    if dry_run and (jobs := submit_study.first_jobs(study)):
        send(jobs, dry_run)
        print()
    print(forecast.of_study(study, sweep.requests, findings))
    if not dry_run:
        cluster = submit_study.start(study, sweep)
        next_step = f"You can log out. Next: htctune status {study.name}"
        print(f"Submitted the study {study.name} as job {cluster}. {next_step}" if cluster else describe(study))
