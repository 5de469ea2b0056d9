"""What all readers share: a row, and text that is decoded within limits."""

import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, NamedTuple

from htctune.data.columns import Layout, fold
from htctune.errors import UserError

MAX_LINE_CHARACTERS = 16_000_000  # of a whole row, with its unused columns
NOT_DECODED = re.compile("[\0\ud800-\udfff]")  # what undecodable bytes, or UTF-16 read as UTF-8, turn into

Encoded = dict[str, Any]  # a row as tokens: its input_ids, and what the task adds


class _Row(NamedTuple):
    place: str  # the file and row, for messages
    cells: dict[str, Any]  # by role
    columns: Layout


class Row(_Row):
    """A row as it was read."""

    @classmethod
    def of(cls, place: str, record: Mapping[str, Any], columns: Layout) -> "Row":
        row = cls(place, {role: record[name] for role, name in columns.items()}, columns)
        row.record.update(record)
        row.others.update({name: cell for name, cell in record.items() if name not in columns.values()})
        return row

    @cached_property
    def record(self) -> dict[str, Any]:
        """All cells, by column and in the file's order."""
        return {}

    @cached_property
    def others(self) -> dict[str, Any]:
        """The cells that no role asked for, by column. Those that the task leaves here are named as unused."""
        return {}

    @cached_property
    def remarks(self) -> list[str]:
        """What was skipped, changed or guessed, to be told to the user."""
        return []

    def find(self, *names: str) -> str | None:
        """The first other column that has one of these names, and is not empty in this row."""
        wanted = set(map(fold, names))
        return next((name for name, cell in self.others.items() if fold(name) in wanted and has_content(cell)), None)


@dataclass(frozen=True)
class Table:
    """What the user has said of a table's form. The rest is found from its header."""

    columns: list[str] | None = None
    separator: str | None = None
    quote: str | None = None  # empty if a quote is just a character
    doubts: bool = True  # whether a row that can be read in two ways is refused
    whole: bool = False  # whether every row and cell is wanted as it stands, the empty ones too
    guesses_conll: bool = True  # whether, for a task on words, a .txt or .tsv file is CoNLL


USUAL_TABLE = Table()


def lengths(row: Encoded) -> list[int]:
    """A model with an encoder and a decoder has a row of tokens for each."""
    return [len(row[name]) for name in ("input_ids", "answer_ids") if name in row]


def has_content(cell: Any) -> bool:
    if isinstance(cell, list | dict):
        return bool(cell)
    return cell is not None and cell == cell and bool(str(cell).strip())  # NaN is how pandas writes an empty cell


def without_nulls(cell: Any) -> Any:
    """Arrow gives each object of a column the fields of all the others, as nulls."""
    if isinstance(cell, list):
        return [without_nulls(item) for item in cell]
    if isinstance(cell, dict):
        return {name: without_nulls(value) for name, value in cell.items() if value is not None}
    return cell


def wrong_encoding(place: str, encoding: str) -> UserError:
    return UserError(
        f"{place}: the text is not {encoding.upper()}. Save the file as UTF-8, or name its encoding: "
        "--encoding cp1252 for Excel's plain CSV, --encoding utf-16 for its Unicode text."
    )


def as_text(file: IO[bytes], encoding: str, newline: str | None = None) -> IO[str]:
    # Bad bytes pass here, and are refused later with their row and column, if that column is used.
    codec = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
    return io.TextIOWrapper(file, codec, errors="surrogateescape", newline=newline)


def read_lines(text: IO[str], name: str) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise too_long(f"{name}, line {number}")
        yield line


def too_long(place: str) -> UserError:
    return UserError(f"{place}: the row is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it.")
