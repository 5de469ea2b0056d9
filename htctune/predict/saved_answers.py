"""Keeps the answers so far. They are all that a job has to save, since its input can be read again."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from htctune.data.formats.vectors import pack_vector, unpack_vector

WINDOWS, PENDING = "windows.jsonl", "pending.json"

Answer = dict[str, Any]  # the columns that a row gets


class SavedAnswers:
    """A line for each finished window of rows, and what there is of the next."""

    def __init__(self, folder: Path, resume_from: Path | None) -> None:
        self.path = folder / WINDOWS
        self.pending: dict[int, Answer] = {}  # by the row's index in its window
        if resume_from:
            (resume_from / WINDOWS).rename(self.path)
            self.pending = dict(json.loads((resume_from / PENDING).read_bytes(), object_hook=unpack_vector))
        self.path.touch()
        self.finished_rows = sum(map(len, self.windows()))

    @property
    def rows(self) -> int:
        return self.finished_rows + len(self.pending)

    def windows(self) -> Iterator[list[Answer]]:
        with self.path.open("rb") as file:
            yield from (json.loads(line, object_hook=unpack_vector) for line in file)

    def finish_window(self) -> list[Answer]:
        answers = [self.pending[index] for index in range(len(self.pending))]
        with self.path.open("a") as file:
            file.write(json.dumps(answers, default=pack_vector) + "\n")
        self.finished_rows, self.pending = self.rows, {}
        return answers

    def save(self, folder: Path) -> None:
        shutil.copyfile(self.path, folder / WINDOWS)
        (folder / PENDING).write_text(json.dumps(list(self.pending.items()), default=pack_vector))
