"""Writes each row's kept columns, and then its answer."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from htctune.data.formats.writers import Record, write_records
from htctune.log import log
from htctune.predict.saved_answers import Answer


class Table:
    def __init__(self, kept: list[str], added: list[str]) -> None:
        self.added = added
        self.names = {name: _free_name(name, added, kept) for name in kept}  # in the input, and in the output
        for name, new_name in self.names.items():
            if name != new_name:
                log.warning(f"The input has a column {name!r} of its own, which comes out as {new_name!r}.")
        self.columns = [*self.names.values(), *added]

    def write(self, path: Path, rows: Iterable[tuple[Record, Answer]], types: list[Any] | None) -> None:
        """Parquet needs the `types` of the columns."""
        schema = None
        if types is not None:
            import pyarrow as pa

            schema = pa.schema(zip(self.columns, types, strict=True))
        write_records(path, (self._joined(*row) for row in rows), self.columns, schema)

    def _joined(self, record: Record, answer: Answer) -> Record:
        kept = {new_name: record.get(name) for name, new_name in self.names.items()}
        return kept | {name: answer.get(name) for name in self.added}


def _free_name(name: str, added: list[str], kept: list[str]) -> str:
    new_name = name
    while new_name in added or (new_name != name and new_name in kept):
        new_name = f"input_{new_name}"
    return new_name
