"""Reads CSV, TSV, workbooks and Parquet, as people and their spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from htctune.data.columns import Layout, find_columns, match_header, missing_columns
from htctune.data.rows import MAX_LINE_CHARACTERS, NOT_DECODED, Row, as_text, read_lines, wrong_encoding
from htctune.errors import UserError

HEADER_SEARCH_LINES = 30


def read_delimited(file: IO[bytes], name: str, layouts: list[Layout], encoding: str) -> Iterator[Row]:
    """The header is the first line in which some separator reveals the columns; a title may precede it."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    text = as_text(file, encoding)
    top = list(itertools.islice(read_lines(text, name), HEADER_SEARCH_LINES))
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
        lines = itertools.islice(read_lines(text, name), skipped, None)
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


def read_workbook(file: IO[bytes], name: str, layouts: list[Layout], encoding: str) -> Iterator[Row]:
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


def read_parquet(file: IO[bytes], name: str, layouts: list[Layout], encoding: str) -> Iterator[Row]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    columns = find_columns(table.schema_arrow.names, layouts, name)
    batches = table.iter_batches(batch_size=256, columns=list(columns.values()))
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield Row(f"{name}, row {number}", {role: row[column] for role, column in columns.items()}, columns)
