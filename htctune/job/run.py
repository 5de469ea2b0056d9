"""A run as the first process of a job keeps it. Only this module changes the run's record."""

import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from htctune.errors import Failure
from htctune.job import software
from htctune.job.checkpoints import data_cache, recovery
from htctune.job.machine import slot
from htctune.job.outputs import delivery, folder_faults, log_copies, model_card
from htctune.log import log
from htctune.secrets import redact_flags
from htctune.settings import JobSettings, Settings
from htctune.settings.declarations import step_of_pause
from htctune.settings.flags import split_job_flags
from htctune.storage.archive import checksums_of, files_in
from htctune.storage.claim import Claim
from htctune.storage.inventory import Inventory
from htctune.storage.migrations import NEW_RUN, Rules, rename_prepared_data
from htctune.storage.record import FORMAT, RECORD_FILE, Record, Start, why_stuck, without_timings
from htctune.storage.replacing import REPLACED, Replacer
from htctune.storage.store import CHECKPOINT, DAMAGED, MODEL, PREPARED, TEST_PROGRESS, Store, run_folder, study_folder
from htctune.storage.sweep_membership import SweepMembership

RECORD_SECONDS = 30
STAGED_RECORD_SECONDS = 600  # staging is for few, large writes


class Run:
    # These exist from `begin` on.
    claim: Claim
    scratch: Path
    record: Record
    start: Start  # this process's entry in the record
    delivered: Path  # from `deliver` on

    def __init__(self, settings: JobSettings) -> None:
        """Reads only. Nothing is touched before `begin` has accepted the settings."""
        self.settings = settings
        self.flags = [] if isinstance(settings, Settings) else redact_flags(sys.argv[1:])
        self.home = Path.cwd()  # the script may change to another folder
        self.results = run_folder(settings.run).absolute()
        is_kept = not slot.is_sandbox() or slot.brings_home(REPLACED)  # a user's own submit file may not name it
        self.replacer = Replacer(self.results, REPLACED if is_kept else self.results / REPLACED.name)
        self.staging = os.environ.get("STAGING_DIR", "").strip()
        self.store = Store(run_folder(settings.run, self.staging).absolute())
        model_to = os.environ.get("HTCTUNE_MODEL_URL", "")
        self.wants_model_home = model_to == "home"
        self.model_url = "" if self.wants_model_home else model_to
        self.has_claim = False
        self.is_open = False  # whether this start is in the record on disk
        self.was_finished = False
        self.pause_at_step: float | None = None  # unless the run has had that pause
        self.began = self.recorded = time.monotonic()
        folder_faults.require_writable(self.store.folder, self.staging)
        self.inventory = Inventory(self.results, self.store.folder)

    @property
    def starts_over(self) -> bool:
        """Tells whether --start_over is yet to be carried out.

        The flag stays in a job's arguments, and must not strike again after each eviction.
        """
        has_struck = _new_id(self.settings.run) in self.inventory.all_ids() or _is_this_jobs(self.inventory.record)
        return self.settings.start_over and not has_struck

    def pinned(self) -> dict[str, Any]:
        return {} if self.starts_over else self.inventory.pinned

    def rules(self) -> Rules:
        return NEW_RUN if self.starts_over else self.inventory.rules

    def begin(self, identity: dict[str, Any], settings: dict[str, Any]) -> Path | None:
        """Takes the run over, and returns the folder of the checkpoint to resume from, if there is one."""
        # Read again: another job may have saved while this one was starting.
        self.inventory = Inventory(self.results, self.store.folder)
        if not self.starts_over:
            self.inventory.refuse_to_lose_work(identity)
        self.record = record = self._record_for(identity)
        self._take_folders()
        resume_from = self.scratch / "resumed"
        step = 0 if self.starts_over else self._restore(resume_from)
        log_copies.restore(resume_from, self.results)

        self.was_finished = record.state == "finished" and 0 < step == record.step
        self.pause_at_step = self._pause_still_owed(step)
        self.start = Start(step, step, "running", socket.gethostname(), pid=os.getpid(), gpus=slot.assigned_gpus())
        self.start.script, self.start.versions = software.script_checksum(), software.versions()
        self.start.activity = "preparing"
        self.began = self.recorded = time.monotonic()
        before = record.starts[-1].flags if step and record.starts and not record.is_prediction else None
        if before is not None and _own_flags(before) != _own_flags(self.flags):
            log.warning(f"The steps so far stay as they are. They were taken with other flags: {' '.join(before)}")
        self.start.flags = self.flags
        record.settings, record.job = settings, slot.job_id()
        record.flags = record.flags if self.was_finished else self.flags
        record.staging = str(Path(self.staging).absolute()) if self.staging else ""
        if not self.was_finished:
            self._add_start()
        # A start that would replace something leaves no trace until it has proved that it can train.
        if not self.was_finished and not (self.starts_over and (self.inventory.has_work or self.inventory.has_model)):
            self.open()
        return resume_from if step else None

    def open(self) -> None:
        """Enters this start in the record, and carries out --start_over. A finished run's record stays as it is."""
        if self.is_open or self.was_finished:
            return
        starts_over = self.starts_over
        if starts_over:
            log.info("Starting over, as asked.")
            delivery.set_model_aside(self.results, self.replacer)
        self.is_open = True
        self._write_record()  # first, since it says which checkpoints no longer count
        if starts_over:
            for folder in (self.store.folder, self.results):
                Store(folder).clear(self.claim, CHECKPOINT, TEST_PROGRESS)
        log_copies.keep_for(self.results)

    def once(self, make: Callable[[Path], None], unaffected_by: Collection[str] = ()) -> Path:
        """Returns a folder that `make` fills. If that takes long, the result is kept for later starts."""
        archive = data_cache.own_archive(self.record, self.store)
        membership = SweepMembership.read(self.results)
        if unaffected_by and membership and self.staging and not archive.exists():
            archive = data_cache.shared_archive(
                self.record, study_folder(membership.sweep, self.staging), unaffected_by
            )
        return data_cache.fetch_or_make(self.scratch / "prepared", make, archive, self.store, self.claim)

    def is_superseded(self) -> bool:
        return self.has_claim and self.claim.is_lost()

    def deliver(self, export: Callable[[Path], None], metrics: dict[str, Any] | None = None, kind: str = MODEL) -> None:
        """Makes results/RUN/model, or another kind of folder, appear whole or not at all."""
        draft = self.claim.private(self.results) / kind
        draft.mkdir()
        export(draft)
        model_card.fill_in(draft, self.record, without_timings(metrics or {}))
        files = files_in(draft)
        checksums, sizes = checksums_of(files), {name: path.stat().st_size for name, path in files.items()}
        if archive := self._archive_for(draft):
            try:
                delivery.send_as_archive(draft, archive, self.claim)
            except OSError as error:
                raise self._blame(archive.parent, error) from None
            self.delivered = draft
            self.record.model_files = {} if self.model_url else {archive.name: archive.stat().st_size}
            self.record.delivered_to = self.model_url or str(archive)
        else:
            self.delivered = self.results / kind
            delivery.put_in_place(draft, self.delivered, checksums, self.record, self.replacer)
            self.record.model_files = sizes
            self.record.delivered_to = str(run_folder(self.record.run) / kind)
        self.record.checksums = checksums
        self.save_record()  # by which the next start knows these files for the kit's own

    def _archive_for(self, draft: Path) -> Path | None:
        """Returns the archive to deliver to, or None to bring the folder home.

        A model that is at home already must be replaced there.
        """
        if self.model_url:
            return self.results / "model.tar"  # which train.sub sends on
        may_stay = draft.name == MODEL and not self.wants_model_home and not (self.results / MODEL).exists()
        if may_stay and self.staging and delivery.is_too_large_for_home(draft):
            return self.store.folder / f"{MODEL}-{self.record.id}.tar"
        return None

    # What happens to the run, as it enters the record

    def note_data(self, data: dict[str, Any]) -> None:
        self.record.data = data

    def note_defaults(self, defaults: dict[str, Any]) -> None:
        self.record.defaults = defaults

    def note_device(self, name: str, gpus: int) -> None:
        self.start.device = name
        self.start.gpus = self.start.gpus or gpus

    def note_training(self, training: dict[str, Any]) -> None:
        self.start.training = training

    def note_max_steps(self, max_steps: int) -> None:
        self.record.max_steps = max_steps

    def note_activity(self, activity: str) -> None:
        self.start.activity = activity

    def note_event(self, event: dict[str, Any]) -> None:
        self.record.loss = event.get("loss", self.record.loss)
        if any(name.startswith("eval_") for name in event):  # several validation sets give an event each
            earlier = self.record.evaluation
            self.record.evaluation = earlier | event if earlier.get("step") == event["step"] else event

    def note_model(self, best_step: int | None, warnings: list[str]) -> None:
        self.record.best_step, self.record.warnings = best_step, warnings

    def note_test(self, test: dict[str, Any]) -> None:
        self.record.test = test

    def reached(self, step: int, seconds_left: float | None = None, activity: str = "training") -> None:
        self.record.step = self.start.to_step = step
        self.record.seconds_left = seconds_left
        self.start.activity = activity
        if time.monotonic() - self.recorded > (STAGED_RECORD_SECONDS if self.staging else RECORD_SECONDS):
            self.recorded = time.monotonic()
            self.save_record()

    def stored(self, step: int) -> None:
        self.record.checkpoint_step = step
        self.save_record()

    def finish(self, metrics: dict[str, Any] | None) -> None:
        if self.record.checkpoint_step == self.record.step:  # a finished run shrinks to its last checkpoint
            self.store.prune(self.claim, keep=1)
            self.store.clear(self.claim, PREPARED, TEST_PROGRESS, DAMAGED)
        self.record.metrics = without_timings(metrics or {}) | self.record.test.get("metrics", {})
        self.record.seconds_left = 0
        self.close("finished")

    def save_record(self) -> None:
        if self.is_open:
            with suppress(Failure):  # the next checkpoint reports a fault of the folder
                self._write_record()

    def close(self, reason: str, error: str | None = None) -> None:
        if self.is_open or reason == "finished":
            self.is_open = False
            states: dict[str, Any] = {state: state for state in ("finished", "paused", "failed")}
            self.record.state, self.record.error = states.get(reason, "stopped"), error
            self.start.reason, self.start.error = reason, error
            with suppress(Failure):
                self._write_record()
        if self.has_claim:
            self.has_claim = False
            self.claim.release()
            with suppress(OSError):
                self.claim.folders[-1].rmdir()

    def _record_for(self, identity: dict[str, Any]) -> Record:
        discarded = self.inventory.all_ids() if self.starts_over else sorted(self.inventory.discarded)
        record = self.inventory.record
        if self.starts_over or record is None or not (self.inventory.has_work or record.identity == identity):
            run_id = _new_id(self.settings.run)
            record = Record(self.settings.run, secrets.token_hex(4) if run_id in discarded else run_id, identity)
        record.discarded = discarded
        record.rules, record.defaults = self.rules().version, self.rules().defaults or record.defaults
        return record

    def _pause_still_owed(self, step: int) -> float | None:
        """Returns `pause_at_step`, unless the run has had that pause.

        Submitted again, a run goes on. But HTCondor restarts the very job that paused, if it has missed its end.
        """
        record, wanted = self.record, self.settings.pause_at_step
        is_same_job = record.state == "paused" and _is_this_jobs(record)
        due = step_of_pause(wanted, record.max_steps) if wanted else None
        if due and (step > due or (step == due and record.has_paused_at(step) and not is_same_job)):
            log.info(f"The run is done with step {due}, so it goes on without a pause.")
            return None
        return wanted

    def _take_folders(self) -> None:
        scratch = self.results.with_name(f".{self.settings.run}.scratch")
        try:
            self.claim = Claim(self.store.folder, self.results, scratch)
        except OSError as error:
            raise self._blame(Path(error.filename or ""), error) from None
        self.has_claim, self.scratch = True, self.claim.private(scratch)

    def _restore(self, target: Path) -> int:
        try:
            step = recovery.restore(self.inventory, self.store, self.claim, self.record.id, target)
        except OSError as error:
            raise self._blame(Path(error.filename or self.results), error) from None
        rename_prepared_data(self.record.format, self.record.id, data_cache.own_archive(self.record, self.store))
        return step

    def _add_start(self) -> None:
        record, start = self.record, self.start
        for earlier in record.starts:
            earlier.reason = "killed" if earlier.reason == "running" else earlier.reason
        if record.starts and (changes := software.changes(record.starts[-1], start)):
            log.warning(f"Since the last start, {changes}. The run goes on, but may differ from an unbroken one.")
        record.step = record.checkpoint_step = start.from_step
        if advice := why_stuck(record):
            log.warning(advice)
        record.starts.append(start)
        record.state, record.error = "running", None
        record.commit, record.versions = software.commit(), start.versions

    def _write_record(self) -> None:
        self.record.format, self.record.updated = FORMAT, time.time()
        self.start.seconds = round(time.monotonic() - self.began, 1)
        failures = []
        for folder in dict.fromkeys([self.results, self.store.folder]):  # a fault of one must not cost the other
            try:
                with self.claim.replacing(folder / RECORD_FILE) as file:
                    file.write(self.record.to_json())
            except OSError as error:
                failures.append(self._blame(folder, error))
        if failures:
            raise failures[0]

    def _blame(self, path: Path, error: OSError) -> Failure:
        return folder_faults.blame(path, error, self.store.folder, self.staging)


def _own_flags(flags: list[str]) -> str:
    return " ".join(split_job_flags(flags)[1])


def _is_this_jobs(record: Record | None) -> bool:
    """Tells whether HTCondor has started the job again that wrote the record."""
    return bool(record and record.job and record.job == slot.job_id())


def _new_id(run: str) -> str:
    """Makes an id for the run.

    It follows from the HTCondor job, so that it survives a kill that comes before anything is spooled.
    """
    number = xxhash.xxh64_intdigest(f"{run} {slot.job_id() or secrets.token_hex()}".encode())
    return "".join("0123456789abcdefghijklmnopqrstuvwxyz"[number // 36**place % 36] for place in range(8))
