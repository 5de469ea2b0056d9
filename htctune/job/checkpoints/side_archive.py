"""Saves the progress of work that follows the last checkpoint, in a small archive of its own."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from htctune.job.job import BaseJob
from htctune.log import log
from htctune.storage.archive import Damaged, extract_archive, files_in, write_archive


class Paused(Exception):
    """The work is saved, and all of the job's processes have to end."""


class SideArchive:
    """To a loop it looks like a BaseJob, with `resume_from`, `stop_signal` and `end_step`. It is for one process."""

    def __init__(self, job: BaseJob, name: str, patience: float = 0) -> None:
        """For its first `patience` seconds, the work goes on despite a signal."""
        self.job, self.publisher = job, job.checkpoints.publisher
        self.patient_until = time.monotonic() + patience
        self.scratch = job.scratch / name
        self.archive = job.run.store.folder / f"{name}.tar"
        self.due = time.monotonic() + self.publisher.interval
        self.resume_from: Path | None = None
        with suppress(FileNotFoundError, Damaged):
            extract_archive(self.archive, self.scratch / "resumed")
            self.resume_from = self.scratch / "resumed"
        self.scratch.mkdir(exist_ok=True)

    @property
    def stop_signal(self) -> int:
        return self.job.stop_signal if time.monotonic() >= self.patient_until else 0

    def heed_signal(self) -> None:
        """Leaves work that has nothing to save yet."""
        if self.stop_signal:
            raise Paused

    def end_step(self, save: Callable[[Path], object], step: int, seconds_left: float | None) -> None:
        self.publisher.check_claim()
        self.job.run.reached(self.job.step, seconds_left, "testing")
        is_stopping = bool(self.stop_signal)
        if not is_stopping and time.monotonic() < self.due:
            return
        is_saved = self._save(save, step)
        if is_stopping or (is_saved and self.publisher.must_exit_to_keep):
            raise Paused
        self.due = time.monotonic() + self.publisher.interval

    def _save(self, save: Callable[[Path], object], rows: int) -> bool:
        draft = self.scratch / "draft"
        try:
            draft.mkdir()
            save(draft)
            with self.job.run.claim.replacing(self.archive) as file:
                write_archive(files_in(draft), file)
        except OSError as error:
            self.publisher.failed(self.archive.parent, error)
            return False
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        log.info(f"Saved the predictions to {rows:,} rows in {self.archive}.")
        return True
