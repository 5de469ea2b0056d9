"""Reads JSON Lines and JSON arrays."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from htctune.data.columns import Layout, find_columns, match_header, missing_columns
from htctune.data.rows import MAX_LINE_CHARACTERS, ReadOptions, Row, as_text, too_long
from htctune.errors import UserError


class Number(str):
    """A number as it was typed, so that the label 1.50 stays so."""


def with_numbers(value: Any) -> Any:
    """Turns each Number back into an int or a float, for what goes to the model as JSON, where 20 is not "20"."""
    if type(value) is str:
        return value
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    if isinstance(value, dict):
        return {name: with_numbers(item) for name, item in value.items()}
    return json.loads(value) if isinstance(value, Number) else value


def read_json(file: IO[bytes], name: str, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    if options.whole:
        layouts = [*layouts, {}]  # which a row without the text fits
    names: list[str] | None = None
    for line, value in _json_values(as_text(file, options), name):
        place = f"{name}, line {line}"
        if not isinstance(value, dict):
            raise UserError(f'{place}: each row must be an object, such as {{"text": "..."}}.')
        if list(value) != names:
            if names and match_header(list(value), layouts, place) is None:
                raise UserError(f"{missing_columns(place, list(value), layouts)} Complete this row, or remove it.")
            names = list(value)
            columns = find_columns(names, layouts, place)
        yield Row.of(place, value, columns)


def _json_values(text: IO[str], name: str) -> Iterator[tuple[int, Any]]:
    """Yields the rows of JSON Lines or of one JSON array, with their line, without holding the whole file."""
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)
    between_rows = re.compile(r"[\s,\[\]\ufeff]*")
    buffer, start, line, open_arrays = "", 0, 1, 0
    while True:
        gap = between_rows.match(buffer, start).group()  # type: ignore[union-attr]
        start, line = start + len(gap), line + gap.count("\n")
        open_arrays += gap.count("[") - gap.count("]")
        try:
            value, end = decoder.raw_decode(buffer, start)
        except RecursionError:
            raise UserError(f"{name}, line {line}: the row is nested too deeply.") from None
        except json.JSONDecodeError as error:
            # A row that is only cut off by the buffer's end fails there, or in a string that is still open.
            is_cut = len(buffer) - error.pos < 16 or error.msg.startswith("Unterminated")
            if is_cut and len(buffer) - start >= MAX_LINE_CHARACTERS:
                raise too_long(f"{name}, line {line}") from None
            if is_cut and (more := text.read(1 << 20)):
                buffer, start = buffer[start:] + more, 0
                continue
            if start == len(buffer) and not open_arrays:
                return
            raise UserError(f"{name}, line {line}: the row that starts here is not valid JSON: {error.msg}.") from None
        yield line, value
        start, line = end, line + buffer.count("\n", start, end)
