"""Reads data files one row at a time, and only the columns that are used."""

import csv
import gzip
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from htctune.data.columns import Layout, match_header, missing_columns
from htctune.errors import UserError

MAX_LINE_CHARACTERS = 16_000_000  # of a whole row, with its unused columns
HEADER_SEARCH_LINES = 30
NOT_DECODED = re.compile("[\0\ud800-\udfff]")  # what undecodable bytes, or UTF-16 read as UTF-8, turn into


class Row(NamedTuple):
    place: str  # the file and row, for messages
    cells: dict[str, Any]  # by role
    columns: Layout


def read_file(path: Path, layouts: list[Layout], encoding: str) -> Iterator[Row]:
    name = path.name.lower()
    reader = READERS.get(Path(name.removesuffix(".gz")).suffix)
    if reader is None:
        raise UserError(f"{path}: unknown kind of file. Use {', '.join(READERS)}, with or without .gz.")
    try:
        with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
            yield from reader(file, str(path), layouts, encoding)
    except UnicodeError:
        raise wrong_encoding(str(path), encoding) from None
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {error}. Is it whole, and of the kind its name says?") from None


def wrong_encoding(place: str, encoding: str) -> UserError:
    return UserError(
        f"{place}: the text is not {encoding.upper()}. Save the file as UTF-8, or name its encoding: "
        "--encoding cp1252 for Excel's plain CSV, --encoding utf-16 for its Unicode text."
    )


def _as_text(file: IO[bytes], encoding: str) -> IO[str]:
    # Bad bytes pass here, and are refused later with their row and column, if that column is used.
    codec = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
    return io.TextIOWrapper(file, codec, errors="surrogateescape")


def _lines(text: IO[str], name: str) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise _too_long(f"{name}, line {number}")
        yield line


def _too_long(place: str) -> UserError:
    return UserError(f"{place}: the row is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it.")


def _read_text(file: IO[bytes], name: str, layouts: list[Layout], encoding: str) -> Iterator[Row]:
    if "label" in layouts[0]:
        raise UserError(f"{name}: plain text has no labels. Use --task causal, or name a table .csv or .tsv.")
    for number, line in enumerate(_lines(_as_text(file, encoding), name), 1):
        if line.strip():
            yield Row(f"{name}, line {number}", {"text": line.removesuffix("\n")}, {"text": "text"})


def _read_delimited(file: IO[bytes], name: str, layouts: list[Layout], encoding: str) -> Iterator[Row]:
    """The header is the first line in which some separator reveals the columns; a title may precede it."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    text = _as_text(file, encoding)
    top = list(itertools.islice(_lines(text, name), HEADER_SEARCH_LINES))
    separators = "\t,;|" if ".tsv" in name.lower() else ",\t;|"

    def split(line: str, separator: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])

    headers = (
        (number, separator)
        for number, line in enumerate(top)
        for separator in sorted(separators, key=line.count, reverse=True)
        if match_header(split(line, separator), layouts, name)
    )
    if (found := next(headers, None)) is None:
        if NOT_DECODED.search("".join(top[:1])):
            raise wrong_encoding(f"{name}, line 1", encoding)
        likely = max((split(line, separator) for line in top[:1] for separator in separators), key=len, default=[])
        raise missing_columns(name, likely, layouts)
    skipped, separator = found

    def records(quoting: Any) -> Iterator[tuple[str, list[str]]]:
        lines = itertools.islice(_lines(text, name), skipped, None)
        is_spaced = f"{separator} " in top[skipped] and not top[skipped].startswith(" ")
        reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=is_spaced, strict=True)
        place = f"{name}, line {skipped + 1}"
        try:
            for cells in reader:
                yield place, cells
                place = f"{name}, line {skipped + reader.line_num + 1}"
        except csv.Error as error:
            raise UserError(
                f"{place}: a quoted cell does not end properly ({error}). "
                'Put the whole cell in quotes, and write each quote inside it twice ("").'
            ) from None

    # Many programs write TSV with no quoting at all, so that a quote is just a character.
    is_unquoted = separator == "\t" and not _succeeds(records(csv.QUOTE_MINIMAL))
    yield from _table_rows(records(csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL), layouts, name)


def _succeeds(records: Iterable[Any]) -> bool:
    try:
        return all(records)
    except UserError:
        return False


def _table_rows(records: Iterator[tuple[str, Any]], layouts: list[Layout], name: str) -> Iterator[Row]:
    """The first record is the header."""
    place, header = next(records)
    positions = match_header(header, layouts, place)
    if positions is None:
        raise missing_columns(name, header, layouts)
    columns = {role: header[position].strip() for role, position in positions.items()}
    for place, cells in records:
        if cells == header or not _has_content(cells):
            continue
        if len(cells) <= max(positions.values()) or _has_content(cells[len(header) :]):
            raise UserError(
                f"{place}: found {len(cells)} cells where the header has {len(header)}. "
                "Put quotes around a cell that holds the separator, and remove lines that are not data."
            )
        yield Row(place, {role: cells[position] for role, position in positions.items()}, columns)


def _has_content(cells: Sequence[Any]) -> bool:
    return any(cell is not None and str(cell).strip() for cell in cells)


def _read_workbook(file: IO[bytes], name: str, layouts: list[Layout], encoding: str) -> Iterator[Row]:
    """Reads the first sheet that has the columns."""
    import openpyxl

    widest: list[str] = []
    for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()  # some programs store a wrong size, which would cut rows off
        rows = enumerate(sheet.iter_rows(values_only=True), 1)
        for _, cells in itertools.islice(rows, HEADER_SEARCH_LINES):
            header = ["" if cell is None else str(cell) for cell in cells]
            if match_header(header, layouts, name):
                width, blanks = len(header), [None] * len(header)
                body = ((f"{name}, sheet {sheet.title}, row {n}", [*row, *blanks][:width]) for n, row in rows)
                yield from _table_rows(itertools.chain([(name, header)], body), layouts, name)
                return
            widest = max(widest, header, key=len)
    raise missing_columns(name, widest, layouts)


def _read_parquet(file: IO[bytes], name: str, layouts: list[Layout], encoding: str) -> Iterator[Row]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    columns = find_columns(table.schema_arrow.names, layouts, name)
    batches = table.iter_batches(batch_size=256, columns=list(columns.values()))
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield Row(f"{name}, row {number}", {role: row[column] for role, column in columns.items()}, columns)


def find_columns(names: list[str], layouts: list[Layout], place: str) -> Layout:
    positions = match_header(names, layouts, place)
    if positions is None:
        raise missing_columns(place, names, layouts)
    return {role: names[position] for role, position in positions.items()}


def _read_json(file: IO[bytes], name: str, layouts: list[Layout], encoding: str) -> Iterator[Row]:
    names: list[str] | None = None
    for line, value in _json_values(_as_text(file, encoding), name, encoding):
        place = f"{name}, line {line}"
        if not isinstance(value, dict):
            raise UserError(f'{place}: each row must be an object, such as {{"text": "..."}}.')
        if list(value) != names:
            names = list(value)
            columns = find_columns(names, layouts, place)
        yield Row(place, {role: value[column] for role, column in columns.items()}, columns)


def _json_values(text: IO[str], name: str, encoding: str) -> Iterator[tuple[int, Any]]:
    """The rows of JSON Lines or of one JSON array, with their line, without holding the whole file."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)  # numbers stay as typed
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
                raise _too_long(f"{name}, line {line}") from None
            if is_cut and (more := text.read(1 << 20)):
                buffer, start = buffer[start:] + more, 0
                continue
            if start == len(buffer) and not open_arrays:
                return
            if NOT_DECODED.search(buffer, start, error.pos + 2):
                raise wrong_encoding(f"{name}, line {line}", encoding) from None
            raise UserError(f"{name}, line {line}: the row that starts here is not valid JSON: {error.msg}.") from None
        yield line, value
        start, line = end, line + buffer.count("\n", start, end)


READERS: dict[str, Callable[[Any, str, list[Layout], str], Iterator[Row]]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".parquet": _read_parquet,
    ".xlsx": _read_workbook,
    ".txt": _read_text,
}
