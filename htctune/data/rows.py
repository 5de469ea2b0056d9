"""What all readers share: a row, and text that is decoded within limits."""

import io
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from htctune.data.columns import Layout
from htctune.errors import UserError

MAX_LINE_CHARACTERS = 16_000_000  # of a whole row, with its unused columns
NOT_DECODED = re.compile("[\0\ud800-\udfff]")  # what undecodable bytes, or UTF-16 read as UTF-8, turn into

Encoded = dict[str, Any]  # a row as tokens: its input_ids, and what the task adds


class Row(NamedTuple):
    """A row as it was read."""

    place: str  # the file and row, for messages
    cells: dict[str, Any]  # by role
    columns: Layout


def wrong_encoding(place: str, encoding: str) -> UserError:
    return UserError(
        f"{place}: the text is not {encoding.upper()}. Save the file as UTF-8, or name its encoding: "
        "--encoding cp1252 for Excel's plain CSV, --encoding utf-16 for its Unicode text."
    )


def as_text(file: IO[bytes], encoding: str) -> IO[str]:
    # Bad bytes pass here, and are refused later with their row and column, if that column is used.
    codec = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
    return io.TextIOWrapper(file, codec, errors="surrogateescape")


def read_lines(text: IO[str], name: str) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise too_long(f"{name}, line {number}")
        yield line


def too_long(place: str) -> UserError:
    return UserError(f"{place}: the row is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it.")
