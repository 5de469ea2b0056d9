"""Keeps the predictions so far. They are all that a job has to save, since its input can be read again."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from htctune.errors import MachineError
from htctune.log import log
from htctune.trainer.task_loss import Prediction

WINDOWS, PENDING, PRECISION = "windows.jsonl", "pending.json", "precision.txt"


def precision_so_far(resume_from: Path | None) -> str | None:
    """Reads the precision of the saved predictions, if there are any."""
    return (resume_from / PRECISION).read_text() if resume_from and (resume_from / PRECISION).exists() else None


class SavedPredictions:
    """A line for each finished window of rows, and what there is of the next."""

    def __init__(self, folder: Path, resume_from: Path | None, precision: str) -> None:
        """`precision` is that of the predictions to come."""
        self.path = folder / WINDOWS
        self.precision = precision_so_far(resume_from) or precision
        _require_same_precision(self.precision, precision)
        self.pending: dict[int, Prediction] = {}  # by the row's index in its window
        if resume_from:
            (resume_from / WINDOWS).rename(self.path)
            self.pending = dict(json.loads((resume_from / PENDING).read_bytes()))
        self.path.touch()
        self.finished_rows = sum(map(len, self.windows()))
        if self.rows and not precision_so_far(resume_from):
            log.warning(f"The predictions so far do not name their precision. The rest are in {precision}.")

    @property
    def rows(self) -> int:
        return self.finished_rows + len(self.pending)

    def windows(self) -> Iterator[list[Prediction]]:
        with self.path.open("rb") as file:
            yield from map(json.loads, file)

    def finish_window(self) -> list[Prediction]:
        predictions = [self.pending[index] for index in range(len(self.pending))]
        with self.path.open("a") as file:
            file.write(json.dumps(predictions) + "\n")
        self.finished_rows, self.pending = self.rows, {}
        return predictions

    def save(self, folder: Path) -> None:
        shutil.copyfile(self.path, folder / WINDOWS)
        (folder / PENDING).write_text(json.dumps(list(self.pending.items())))
        if self.rows:
            (folder / PRECISION).write_text(self.precision)


def _require_same_precision(so_far: str, now: str) -> None:
    if (so_far, now) == ("tf32", "fp32"):  # the same weights and types, so that is not worth a wait for another GPU
        log.warning(
            "The predictions so far are in tf32, which this device lacks. The rest are in fp32, with more digits."
        )
    elif so_far != now:
        raise MachineError(
            f"The predictions so far are in {so_far}, which this GPU lacks or has no room for. "
            "They are kept, and the job looks for a GPU like the one that it began on."
        )
