"""Gets an answer for each row of a corpus, one window at a time, and can stop and go on after any batch."""

import itertools
import time
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from htctune.job.checkpoints.side_archive import SideArchive
from htctune.job.job import BaseJob
from htctune.log import duration, log
from htctune.predict.saved_answers import Answer, SavedAnswers
from htctune.storage.store import PREDICTIONS

# Rows may be sorted by length within a window. Its size bounds the memory.
WINDOW_ROWS, WINDOW_CHARACTERS = 4096, 2_000_000
LOG_SECONDS = 60


class HasRecord(Protocol):
    @property
    def record(self) -> dict[str, Any]: ...


R = TypeVar("R", bound=HasRecord)


class Answerer(Protocol[R]):
    """One of the kit's models, or a user's function."""

    window_step: int  # a window's number of rows is a multiple of this

    def answers(
        self, window: list[R], done: Container[int], heed_signal: Callable[..., None]
    ) -> Iterator[dict[int, Answer]]:
        """Yields each batch's answers by their row's index, until all rows are `done`."""


class PredictionLoop(Generic[R]):
    def __init__(
        self, answerer: Answerer[R], saver: BaseJob | SideArchive, total: int, note: Callable[[Path], object]
    ) -> None:
        """`note` writes into a checkpoint what a later start has to match."""
        self.answerer, self.saver, self.total, self.note = answerer, saver, total, note
        self.saved = SavedAnswers(saver.scratch, saver.resume_from)
        self.first_row = self.reported = self.saved.rows
        self.began = self.logged = time.monotonic()
        log.info(f"{'Resuming' if self.first_row else 'Starting'} from row {self.first_row:,} of {total:,}.")

    def predicted(self, corpus: Iterable[R]) -> Iterator[tuple[R, Answer]]:
        """Gives every row with its answer, also from earlier starts and earlier calls."""
        rows, saved = iter(corpus), self.saved
        for answers in saved.windows():
            self.heed_signal()
            yield from zip(itertools.islice(rows, len(answers)), answers, strict=True)
        self.began = time.monotonic()
        while window := _next_window(rows, self.answerer.window_step, least=max(saved.pending, default=0) + 1):
            for batch in self.answerer.answers(window, saved.pending, self.heed_signal):
                saved.pending |= batch
                self._end_step()
            yield from zip(window, saved.finish_window(), strict=True)

    def save(self, folder: Path) -> None:
        self.saved.save(folder)
        if self.saved.rows:
            self.note(folder)

    def heed_signal(self, *_: Any) -> None:
        if self.saver.stop_signal:
            self._end_step()

    def _end_step(self) -> None:
        done, now = self.saved.rows, time.monotonic()
        if done == self.reported and not self.saver.stop_signal:  # or a start could end before it has gained a row
            return
        self.reported = done
        seconds_left = (now - self.began) / max(done - self.first_row, 1) * (self.total - done)
        if now - self.logged > LOG_SECONDS:
            self.logged = now
            log.info(f"Row {done:,}/{self.total:,} ({done / self.total:.0%}), {duration(seconds_left)} left")
        self.saver.end_step(self.save, done, seconds_left)


def finish_predictions(job: BaseJob, loop: PredictionLoop, summary: dict[str, Any]) -> None:
    job.run.note_test(summary)
    job.finish(loop.save)
    where = f"go to {job.run.model_url}" if job.run.model_url else f"are in results/{job.settings.run}/{PREDICTIONS}"
    log.info(f"Finished. The predictions {where}.")


def _next_window(rows: Iterator[R], step: int, least: int) -> list[R]:
    window, characters = [], 0
    for row in rows:
        window.append(row)
        characters += len(str(row.record))
        is_full = len(window) >= WINDOW_ROWS or characters >= WINDOW_CHARACTERS
        if is_full and len(window) >= least and len(window) % step == 0:
            break
    return window
