"""Reads Excel's workbooks."""

import itertools
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from htctune.data.columns import ANY_COLUMNS, Layout, match_header, missing_columns, named
from htctune.data.formats.tables import (
    HEADER_SEARCH_LINES,
    NAME_A_COLUMN,
    Records,
    above_header,
    own_columns,
    table_rows,
)
from htctune.data.rows import ReadOptions, Row, has_content
from htctune.errors import UserError

MAX_UNPACKED_BYTES = 1_000_000_000  # openpyxl holds all of a workbook's texts in memory
CONTROL_CHARACTER = re.compile("_x(00[01][0-9A-Fa-f])_")  # as Excel stores a line break


def read_workbook(file: IO[bytes], name: str, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED_BYTES:
        raise UserError(f"{name} is over the limit of 1 GB unpacked. Save it as CSV.")
    try:
        yield from _first_fitting_sheet(file, name, layouts, options)
    except (LookupError, SyntaxError, TypeError, AttributeError) as error:  # openpyxl has no error of its own for these
        raise UserError(f"Cannot read {name} as a workbook ({error}). Open it, and save it again as .xlsx.") from None


def _first_fitting_sheet(file: IO[bytes], name: str, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    import openpyxl

    sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    if layouts == ANY_COLUMNS:
        tops = ([cells for _, cells in itertools.islice(_records(each, name), HEADER_SEARCH_LINES)] for each in sheets)
        top, *others = list(filter(None, tops)) or [[]]
        if others:
            raise UserError(f"{name} has several sheets, and the first with your columns is read. {NAME_A_COLUMN}")
        layouts = named(options.columns) if options.columns else own_columns(top, name)
    widest: list[str] = []
    for sheet in sheets:
        records = _records(sheet, name)
        header, skipped = (options.columns, 0) if options.columns else _find_header(records, layouts, name)
        if options.columns or match_header(header, layouts, name):
            alike = (each for each in sheets[sheets.index(sheet) + 1 :] if _has_columns(each, layouts, name, options))
            remarks = [*above_header(skipped), *(f"the sheet {each.title!r} is not read." for each in alike)]
            yield from table_rows(_padded(records, header), header, layouts, name, remarks, options)
            return
        widest = max(widest, header, key=len)
    error = missing_columns(name, widest, layouts)
    error.has_header = None
    raise error


def _find_header(records: Records, layouts: list[Layout], name: str) -> tuple[list[str], int]:
    """Reads up to the header, and counts the rows above it. If there is none, it gives the widest row."""
    rows = []
    for _, cells in itertools.islice(records, HEADER_SEARCH_LINES):
        rows.append(["" if cell is None else str(cell) for cell in cells])
        if match_header(rows[-1], layouts, name):
            return rows[-1], sum(map(any, rows[:-1]))
    return max(rows, key=len, default=[]), 0


def _has_columns(sheet: Any, layouts: list[Layout], name: str, options: ReadOptions) -> bool:
    return bool(options.columns or match_header(_find_header(_records(sheet, name), layouts, name)[0], layouts, name))


def _records(sheet: Any, name: str) -> Records:
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut rows off
    place, last = f"{name}, sheet {sheet.title}, row", 0
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if any(map(has_content, cells)):  # below its last row, a sheet may have thousands that are only formatted
            yield from ((f"{place} {empty}", []) for empty in range(last + 1, number))
            yield f"{place} {number}", [_as_typed(cell) for cell in cells]
            last = number


def _padded(records: Records, header: list[str]) -> Records:
    """Pads each record to the header's width, since a sheet does not store the empty cells that end a row."""
    return ((place, [*cells, *[None] * (len(header) - len(cells))]) for place, cells in records)


def _as_typed(cell: Any) -> Any:
    return CONTROL_CHARACTER.sub(lambda code: chr(int(code[1], 16)), cell) if isinstance(cell, str) else cell
