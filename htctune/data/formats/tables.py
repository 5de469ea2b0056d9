"""Turns the lines of a table into rows, and refuses those whose cells may have slipped."""

import itertools
import re
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Any

from htctune.data.columns import NO_HEADER, Layout, fold, match_header, missing_columns, named
from htctune.data.rows import ReadOptions, Row, has_content
from htctune.errors import UserError

HEADER_SEARCH_LINES = 30
TOTAL = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)
NO_NAME = re.compile(r"[-+]?\d[\d.,:/ -]*")  # a number or a date
NAME_A_COLUMN = "Name one or more of your columns in --keep_columns."
QUALTRICS = re.compile(r"""Response ?ID$|Start ?Date$|\{["']ImportId["']""")

Records = Iterator[tuple[str, Sequence[Any]]]  # the place and the cells of each line


def table_rows(
    records: Records, header: list[str], layouts: list[Layout], name: str, remarks: list[str], options: ReadOptions
) -> Iterator[Row]:
    """Turns a table's records into rows. `remarks` are about the whole table, and go with its next row."""
    positions = match_header(header, layouts, name)
    if positions is None:
        raise missing_columns(name, header, layouts)
    columns = {role: header[position].strip() for role, position in positions.items()}
    folded = [fold(cell) for cell in header]
    if options.knows_exports:
        records = _without_survey_headers(records)
    last = None
    for place, cells in records:
        is_header = [fold(str(cell or "")[:200]) for cell in cells[: len(header)]] == folded  # of a joined file
        if not options.whole and (is_header or not any(map(has_content, cells))):
            continue
        if len(cells) <= max(positions.values()):
            raise wrong_width(place, cells, header)
        row = Row(place, {role: cells[position] for role, position in positions.items()}, columns)
        for position, cell in enumerate(cells):
            column = header[position].strip() if position < len(header) else ""
            if not column and not has_content(cell):
                continue
            column = column if column and column not in row.record else f"column {position + 1}"
            row.record[column] = cell
            if position not in positions.values():
                row.others[column] = cell
        row.remarks.extend(remarks)
        remarks.clear()
        last = row if any(map(has_content, cells)) else last
        yield row
    if last and options.knows_exports and _is_total(last):
        raise UserError(f"{last.place}: the last row looks like a total. Remove it, or move it up if it is data.")


def own_columns(top: Sequence[Sequence[Any]], name: str) -> list[Layout]:
    """Finds the header among a table's first lines, if no column is known to look for.

    A title fills only the first cell. The line after it has to name nearly all cells, and with no numbers.
    """
    lines = [cells for cells in top if any(map(has_content, cells))] or [["text"]]
    widths = [sum(map(has_content, cells[1:])) for cells in lines]
    start = next((number for number, width in enumerate(widths) if width), 0)
    names = [str(cell) for cell in lines[start] if has_content(cell)]
    if median_low(widths[start:]) > widths[start] or any(NO_NAME.fullmatch(each.strip()) for each in names):
        raise UserError(
            f"{name}: cannot tell whether the header is {', '.join(repr(each[:40]) for each in names[:5])}. "
            f"{NAME_A_COLUMN} If the table has no header, {NO_HEADER}"
        )
    return named(names)


def _is_total(row: Row) -> bool:
    first = next((str(cell) for cell in row.record.values() if has_content(cell)), "")
    return bool(TOTAL.fullmatch(first.strip()) and re.fullmatch(r"-?[\d.,]+", str(row.cells.get("label")).strip()))


def _without_survey_headers(records: Records) -> Records:
    """Skips the lines that Qualtrics puts below the header: its questions, and in CSV also their ids."""
    top = list(itertools.islice(records, 2))
    headers = [number for number, (_, cells) in enumerate(top, 1) if any(map(QUALTRICS.match, map(str, cells)))]
    return itertools.chain(top[max(headers, default=0) :], records)


def wrong_width(place: str, cells: Sequence[Any], header: list[str]) -> UserError:
    return UserError(
        f"{place}: found {len(cells)} cells where the header has {len(header)}. Put quotes around a cell that holds "
        "the separator, and remove lines that are not data. If the file quotes 'like this', give --quote single."
    )


def above_header(lines: int) -> list[str]:
    return [f"the {lines} line(s) above the header are not read."] if lines else []
