"""The answers so far. They are all that a prediction has to save, since its input can be read again."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from htctune.scores.scoring import Answer

WINDOWS, PENDING = "windows.jsonl", "pending.json"


class Ledger:
    """A line for each finished window of rows, and what there is of the next."""

    def __init__(self, folder: Path, resume_from: Path | None) -> None:
        self.path = folder / WINDOWS
        self.pending: dict[int, Answer] = {}  # by the row's index in its window
        if resume_from:
            (resume_from / WINDOWS).rename(self.path)
            self.pending = dict(json.loads((resume_from / PENDING).read_bytes()))
        self.path.touch()
        self.finished_rows = sum(map(len, self.windows()))

    @property
    def rows(self) -> int:
        return self.finished_rows + len(self.pending)

    def windows(self) -> Iterator[list[Answer]]:
        with self.path.open("rb") as file:
            yield from map(json.loads, file)

    def finish_window(self) -> list[Answer]:
        answers = [self.pending[index] for index in range(len(self.pending))]
        with self.path.open("a") as file:
            file.write(json.dumps(answers) + "\n")
        self.finished_rows, self.pending = self.rows, {}
        return answers

    def save(self, folder: Path) -> None:
        shutil.copyfile(self.path, folder / WINDOWS)
        (folder / PENDING).write_text(json.dumps(list(self.pending.items())))
