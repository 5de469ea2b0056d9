"""Gathers what is known of each run: from results/, from staging or the spool, and from its event log."""

import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from htctune.cli.pool import condor
from htctune.errors import MachineError, UserError
from htctune.storage.archive import peek
from htctune.storage.delivered import first_missing
from htctune.storage.inventory import Inventory, current_record
from htctune.storage.record import METRICS_FILE, RECORD_FILE, Record, metric_events
from htctune.storage.store import MODEL, PREDICTIONS, Store, run_folder
from htctune.storage.sweep_membership import MEMBERSHIP_FILE, SweepMembership

QUEUE_STATES = {"EXECUTE": "running", "JOB_HELD": "held", "JOB_ABORTED": "removed", "JOB_TERMINATED": "done"}
QUEUE_STATES |= dict.fromkeys(
    ["SUBMIT", "JOB_EVICTED", "JOB_RELEASED", "SHADOW_EXCEPTION", "JOB_RECONNECT_FAILED"], "idle"
)
INPUT_TRANSFER_TYPES = (1, 2)  # queued, and started
EXACTLY = "$"  # after a name, which then is not the beginning of others
STOP_REASON = "htctune stop"
SILENT_SECONDS = 1800  # after which a process that cannot be looked at is taken for dead


@dataclass
class JobEvent:
    """The last event that changed the state of a run's newest job."""

    job_id: str
    state: str
    time: float
    details: dict[str, Any]

    @property
    def is_queued(self) -> bool:
        return self.state in ("idle", "running", "held")

    @property
    def has_slot(self) -> bool:
        """Tells whether an idle job is about to start. HTCondor logs the start only once the image has been pulled."""
        return self.details.get("MyType") == "FileTransferEvent"

    @property
    def has_failed(self) -> bool:
        return self.state == "done" and self.details.get("ReturnValue") != 0


def is_held_by_stop(event: JobEvent) -> bool:
    return event.state == "held" and STOP_REASON in event.details.get("HoldReason", "")


@dataclass
class RunView:
    name: str
    record: Record | None  # the most recent copy
    folder: Path  # where that copy lies
    event: JobEvent | None
    problem: str | None = None  # why there is no record, if there should be one

    @property
    def state(self) -> str:
        event, record = self.event, self.record
        if event and event.is_queued:
            return event.state
        if self.problem:
            return "unreadable"
        if record and record.state == "finished":
            return "undelivered" if self.missing_file else "finished"
        if event and event.has_failed and not (record and record.updated > event.time):
            return "failed"  # in a study, such a job leaves the queue
        if event and event.state == "removed" and not (record and record.updated > event.time):
            return "stopped" if record and record.checkpoint_step else "removed"
        if record:
            return "killed" if record.state == "running" and not self._may_be_alive(record) else record.state
        if self.membership and not event:
            return "waiting"
        has_ended = event and event.state == "done" and run_folder(self.name).exists()
        return "finished" if has_ended else "unknown"  # a script that begins no run keeps no record

    @property
    def warnings(self) -> list[str]:
        """What the validation and the test have found amiss with the delivered model."""
        found = [*self.record.warnings, *self.record.test.get("warnings", [])] if self.record else []
        return [f"{self.name}: {warning}" for warning in found]

    @cached_property
    def missing_file(self) -> Path | None:
        """The first of a finished run's delivered files that is missing.

        A job can be cut off before they reach home.
        """
        return first_missing(self.record, run_folder(self.name)) if self.record else None

    @cached_property
    def membership(self) -> SweepMembership | None:
        return SweepMembership.read(run_folder(self.name))

    def process(self) -> psutil.Process | None:
        """Returns the run's process, if it is training on this machine and outside a pool."""
        record = self.record
        if record and record.state == "running" and record.starts and not record.job:
            start = record.starts[-1]
            with suppress(psutil.Error):
                if start.pid and start.host == socket.gethostname():
                    process = psutil.Process(start.pid)
                    # A number is used again after its process has ended.
                    if process.create_time() <= record.updated + 1 and process.status() != psutil.STATUS_ZOMBIE:
                        return process
        return None

    def history(self) -> list[dict[str, Any]]:
        """Returns the events of metrics.jsonl. On staging they are inside the checkpoints."""
        with suppress(OSError):
            lines = (self.folder / METRICS_FILE).read_bytes().split(b"\n")[:-1]
            return [event for line in lines if (event := _metric_event(line))]
        for archive in Store(self.folder).checkpoints():
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                return metric_events(json.loads(peek(archive, "trainer_state.json"))["log_history"])
        return []

    def _may_be_alive(self, record: Record) -> bool:
        start = record.starts[-1] if record.starts else None
        if start and start.host == socket.gethostname() and not record.job:
            return bool(self.process()) if start.pid else time.time() - record.updated < 90  # format 1 has no pid
        return time.time() - record.updated < SILENT_SECONDS


def queue_if_reachable() -> dict[str, condor.QueuedJob]:
    try:
        return condor.queued_jobs() if Path("logs").is_dir() else {}
    except MachineError:
        return {}


def run_names() -> set[str]:
    names = {path.stem for path in Path("logs").glob("*.log")}
    files = [*Path("results").glob(f"*/{RECORD_FILE}"), *Path("results").glob(f"*/{MEMBERSHIP_FILE}")]
    return names | {path.parent.name for path in files}


def runs_of_sweep(name: str) -> list[str]:
    memberships = {
        path.parent.name: SweepMembership.read(path.parent) for path in Path("results").glob(f"*/{MEMBERSHIP_FILE}")
    }
    return sorted(run for run, membership in memberships.items() if membership and membership.sweep == name)


def find_runs(patterns: list[str], queue: dict[str, condor.QueuedJob], staging: str | None) -> list[RunView]:
    """Finds the runs of this folder whose names begin with, or match, one of the patterns."""
    names = run_names()
    if patterns:
        exact = {pattern.removesuffix(EXACTLY) for pattern in patterns if pattern.endswith(EXACTLY)}
        beginnings = [f"{pattern}*" for pattern in patterns if not pattern.endswith(EXACTLY)]
        names = {name for name in names if name in exact or any(map(Path(name).match, beginnings))}
    if not names:
        raise UserError("There are no such runs here. Change to the folder that you submitted from.")
    return [view_of(name, queue.get(name), staging) for name in sorted(names)]


def one_run(name: str, queue: dict[str, condor.QueuedJob], staging: str | None = None) -> RunView:
    if name not in run_names():
        raise UserError(f"There is no run {name} here. `htctune status` lists those of this folder.")
    return view_of(name, queue.get(name), staging)


def folders_of(name: str, event: JobEvent | None, *stagings: str | None) -> list[Path]:
    """Lists every place that may hold a part of the run, with results/ first."""
    remembered = Path("logs", f"{name}.staging")  # by before-queue.sh
    last_used = remembered.read_text().strip() if remembered.is_file() else os.environ.get("STAGING")
    folders = [run_folder(name), *(run_folder(name, staging) for staging in (*stagings, last_used) if staging)]
    if event and event.is_queued:
        with suppress(MachineError):
            folders.append(condor.spool_folder(event.job_id) / run_folder(name))
    return [folder for folder in dict.fromkeys(folders) if os.access(folder, os.R_OK) or folder == folders[0]]


def inventory_of(name: str, *stagings: str | None) -> Inventory:
    return Inventory(*folders_of(name, last_event(name), *stagings))


def view_of(name: str, job: condor.QueuedJob | None, staging: str | None) -> RunView:
    """Reads each run.json, and lists no folder unless it has to: `status --watch` does this often."""
    event, copies = last_event(name), {}
    folders = folders_of(name, event, job.staging if job else None, staging)
    try:
        for folder in folders:
            with suppress(OSError):
                if record := Store(folder).read_record():
                    copies[folder] = record
                    elsewhere = run_folder(name, record.staging)
                    if record.run == name and elsewhere not in folders:
                        folders.append(elsewhere)
    except UserError as error:
        return RunView(name, None, folders[0], event, str(error))
    record = current_record(copies.values())
    if record and is_set_aside(name, record):
        return RunView(name, None, folders[0], event)
    if record is None and (path := folders[0] / RECORD_FILE).exists():
        return RunView(name, None, folders[0], event, f"{path} is damaged. The run's other files are untouched.")
    folder = next((folder for folder, copy in copies.items() if copy == record), folders[0])
    return RunView(name, record, folder, event)


def is_set_aside(name: str, record: Record) -> bool:
    """Tells whether a submit with --start_over has moved this run's results away, and no job has begun the run anew."""
    note = Path("logs", f"{name}.aside")  # by before-queue.sh
    earlier = Record.from_json(note.read_bytes()) if note.is_file() else None
    is_same = earlier and (earlier.id, earlier.updated) == (record.id, record.updated)
    return bool(is_same) and not any((run_folder(name) / kind).exists() for kind in (MODEL, PREDICTIONS))


def last_event(name: str, of_job: str | None = None) -> JobEvent | None:
    return last_event_in(Path("logs", f"{name}.log"), of_job)


def last_event_in(log: Path, of_job: str | None = None) -> JobEvent | None:
    newest = None
    with suppress(MachineError, OSError), condor.bindings() as htcondor, htcondor.JobEventLog(str(log)) as events:
        for event in events.events(stop_after=0):
            job_id, kind = f"{event.cluster}.{event.proc}", event.type.name
            if of_job not in (None, job_id):
                continue
            if kind in QUEUE_STATES and (kind == "SUBMIT" or newest is None or newest.job_id == job_id):
                newest = JobEvent(job_id, QUEUE_STATES[kind], event.timestamp, dict(event))
            elif newest and (newest.job_id, newest.state) == (job_id, "idle") and _begins_input(event):
                newest.details = dict(event)
    return newest


def _begins_input(event: Any) -> bool:
    return event.type.name == "FILE_TRANSFER" and event.get("Type") in INPUT_TRANSFER_TYPES


def _metric_event(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        event = json.loads(line)
        if isinstance(event, dict) and isinstance(event.get("step"), int):
            return event
    return None
