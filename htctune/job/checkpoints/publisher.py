"""Decides when a checkpoint is due, and copies it to the store while training goes on."""

import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from htctune.errors import Failure
from htctune.job.machine import slot
from htctune.job.machine.deadline import Deadline
from htctune.job.outputs import folder_faults, log_copies
from htctune.job.run import Run
from htctune.log import duration, log, size
from htctune.storage.archive import Writer
from htctune.storage.claim import Superseded
from htctune.storage.record import RECORD_FILE

STAGING_MINUTES, SPOOL_MINUTES = 20, 60
RETRY_SECONDS = 60
CLAIM_CHECK_SECONDS = 15
GIVE_UP_SECONDS = 3600  # beyond this, training without checkpoints risks more than stopping does
LAST_CHANCE_PAUSES = (0, 1, 4)


class Publisher:
    def __init__(self, run: Run, deadline: Deadline) -> None:
        self.run, self.deadline = run, deadline
        self.save_began = time.monotonic()  # of the checkpoint that is being written or copied
        minutes = run.settings.checkpoint_minutes
        self.interval = 60 * ((STAGING_MINUTES if run.staging else SPOOL_MINUTES) if minutes is None else minutes)
        # Without staging, HTCondor takes a checkpoint off the machine only when the job exits.
        self.must_exit_to_keep = slot.under_htcondor() and not run.staging
        self.due: float | None = None  # the clock starts with the first step
        self.claim_check_due = 0.0
        self.failing_since: float | None = None
        self.copier = ThreadPoolExecutor(1)
        self.copy: Future[int | None] | None = None

    def check_claim(self) -> None:
        """Raises Superseded if a newer job has taken the run over.

        It looks only now and then, since a look at staging can take as long as a step on a GPU.
        """
        if time.monotonic() >= self.claim_check_due:
            self.claim_check_due = time.monotonic() + CLAIM_CHECK_SECONDS
            if self.run.claim.is_lost():
                raise Superseded

    def is_due(self) -> bool:
        if self.copy and self.copy.done():
            self.wait()
        if self.due is None:
            self.due = time.monotonic() + self.interval
        # One that would still be under way at the slot's last save would only delay that.
        return self.copy is None and time.monotonic() >= self.due and not self.deadline.is_near(saves_before=1)

    def publish(self, folder: Path, step: int, is_last: bool, in_memory: dict[str, Writer] | None = None) -> None:
        """Starts the copy. The last one before an exit gets several tries."""
        if not self.must_exit_to_keep:
            self.due = time.monotonic() + self.interval
        pauses = LAST_CHANCE_PAUSES if is_last else (0,)
        self.copy = self.copier.submit(self._copy, folder, in_memory, step, self.run.record.to_json(), pauses)

    def wait(self) -> bool:
        """Waits for the copy that is under way, if any, and returns whether it has arrived."""
        copy, self.copy = self.copy, None
        step = copy.result() if copy else None
        if step is not None:
            self.failing_since = None
            self.run.stored(step)
        return step is not None

    def close(self) -> None:
        """Waits for a copy that is under way, and ends the copying thread."""
        with suppress(Failure):  # which would hide why the job is leaving
            self.wait()
        self.copier.shutdown()

    def failed(self, folder: Path, cause: Exception | None) -> None:
        """Handles a checkpoint that could not be written.

        A passing fault costs a warning. A lasting one ends the job.
        """
        if self.run.claim.is_lost():
            raise Superseded
        now = time.monotonic()
        self.failing_since = self.failing_since or now
        self.due = now + min(self.interval, RETRY_SECONDS)
        message = f"Cannot write a checkpoint to {folder}: {getattr(cause, 'strerror', None) or cause}."
        if now - self.failing_since > GIVE_UP_SECONDS:
            kind = folder_faults.kind_of_fault(folder, cause, self.run.staging)
            raise kind(f"{message} This has lasted {duration(GIVE_UP_SECONDS)}. If it is full, make room.")
        log.warning(message)

    def _replace_a_deleted_store(self) -> None:
        """Makes the store again if it was deleted.

        If staging itself is absent, that is an outage, and the checkpoints will be back.
        """
        run = self.run
        if run.staging and Path(run.staging).is_dir() and not run.store.folder.exists():
            log.warning(f"{run.store.folder} was deleted, and the earlier checkpoints with it. Making it again.")
            run.claim.take(run.store.folder)

    def _copy(
        self, folder: Path, in_memory: dict[str, Writer] | None, step: int, record: bytes, pauses: tuple[int, ...]
    ) -> int | None:
        """Copies a checkpoint to the store, and returns its step, or None if that failed.

        It runs in a thread, and so leaves the run's record alone.
        """
        try:
            for pause in pauses:
                time.sleep(pause)
                began = time.monotonic()
                try:
                    (folder / RECORD_FILE).write_bytes(record)
                    log_copies.add_to_checkpoint(self.run.results, folder)
                    self._replace_a_deleted_store()
                    archive = self.run.store.publish(self.run.claim, folder, step, in_memory)
                except OSError as error:
                    self.failed(self.run.store.folder, error)
                    continue
                took = time.monotonic() - began
                self.deadline.note_save(time.monotonic() - self.save_began)
                saved = f"{step:,} rows" if self.run.record.is_prediction else f"step {step}"
                log.info(f"Saved {saved} to {archive} ({size(archive.stat().st_size)} in {took:.1f} s).")
                return step
            return None
        finally:
            shutil.rmtree(folder, ignore_errors=True)
