"""A row as it was read from a file, and what all readers of files share."""

import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from htctune.data.columns import Layout, fold
from htctune.errors import UserError

MAX_LINE_CHARACTERS = 16_000_000  # of a whole row, with its unused columns
NO_TEXT = re.compile("[\0\ud800-\udfff]")  # these decode without an error, but no real text has them

NO_LABEL = -100  # a token's target that torch's losses skip

Encoded = dict[str, Any]  # a row as tokens: its input_ids, and what the task adds


@dataclass
class Row:
    """A role, such as "text" or "label", is what a column means to the task, whatever the file calls it."""

    place: str  # the file and line, for messages
    cells: dict[str, Any]  # by role
    columns: Layout
    record: dict[str, Any] = field(default_factory=dict)  # all cells, by column and in the file's order
    others: dict[str, Any] = field(default_factory=dict)  # the cells that the task has not used, by column
    remarks: list[str] = field(default_factory=list)  # what was skipped or changed, to be told to the user

    @classmethod
    def of(cls, place: str, record: Mapping[str, Any], columns: Layout) -> "Row":
        others = {name: cell for name, cell in record.items() if name not in columns.values()}
        return cls(place, {role: record[name] for role, name in columns.items()}, columns, dict(record), others)

    def text(self, role: str) -> str:
        """Returns that role's cell as text. An empty cell gives ""."""
        return cell_text(self.cells[role], self.place_of(self.columns[role]))

    def place_of(self, column: str) -> str:
        return f"{self.place}, column {column!r}"

    def find(self, *names: str) -> str | None:
        """Finds an unused column that has one of these names, and is not empty in this row."""
        wanted = set(map(fold, names))
        return next((name for name, cell in self.others.items() if fold(name) in wanted and has_content(cell)), None)


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. What is None here is found from its header."""

    columns: list[str] | None = None
    separator: str | None = None
    quote: str | None = None  # empty if a quote is just a character
    encoding: str = "utf-8"
    decoding_errors: str = "strict"
    refuses_ambiguous_rows: bool = True
    knows_exports: bool = True
    whole: bool = False  # whether every row and cell is wanted as it stands, the empty ones too
    all_columns: bool = False  # whether Parquet, which can skip columns, also reads those that the task does not use
    guesses_conll: bool = True  # whether, for a task on words, a .txt or .tsv file is CoNLL


def cell_text(cell: Any, place: str) -> str:
    if isinstance(cell, list | dict):
        raise UserError(f"{place}: expected a single text or label, but found a list or an object. Make it a text.")
    if cell is None or cell != cell:  # NaN is how pandas writes an empty cell
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float) and cell.is_integer():  # spreadsheets store every number as a float
        return str(int(cell))
    text = cell.decode() if isinstance(cell, bytes) else str(cell)
    if NO_TEXT.search(text):
        raise no_text(place)
    return text.replace("\r\n", "\n")


def no_text(place: str) -> UserError:
    return UserError(
        f"{place}: the cell holds characters that are no text, such as NUL. Remove them. "
        "If the file is UTF-16, give --encoding utf-16-le."
    )


def lengths(row: Encoded) -> list[int]:
    """Returns the row's length in tokens. For a model with an encoder and a decoder, there is one for each."""
    return [len(row[name]) for name in ("input_ids", "answer_ids") if name in row]


def has_content(cell: Any) -> bool:
    if isinstance(cell, list | dict):
        return bool(cell)
    return cell is not None and cell == cell and bool(str(cell).strip())  # NaN is how pandas writes an empty cell


def without_nulls(cell: Any) -> Any:
    """Drops the fields that are null. Arrow gives each object of a column the fields of all the others, as nulls."""
    if isinstance(cell, list):
        return [without_nulls(item) for item in cell]
    if isinstance(cell, dict):
        return {name: without_nulls(value) for name, value in cell.items() if value is not None}
    return cell


def as_text(file: IO[bytes], options: ReadOptions, newline: str | None = None) -> IO[str]:
    codec = "utf-8-sig" if options.encoding.lower() in ("utf-8", "utf8") else options.encoding
    return io.TextIOWrapper(file, codec, options.decoding_errors, newline)


def read_lines(text: IO[str], name: str) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise too_long(f"{name}, line {number}")
        yield line


def too_long(place: str) -> UserError:
    return UserError(f"{place}: the row is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it.")
