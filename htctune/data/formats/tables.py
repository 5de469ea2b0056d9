"""Turns the lines of a table into rows, and refuses those whose cells may have slipped."""

from collections.abc import Iterator, Sequence
from typing import Any

from htctune.data.columns import Layout, fold, match_header, missing_columns
from htctune.data.rows import Row, has_content
from htctune.errors import UserError

HEADER_SEARCH_LINES = 30

Records = Iterator[tuple[str, Sequence[Any]]]  # the place and the cells of each line


def table_rows(
    records: Records, header: list[str], layouts: list[Layout], name: str, remarks: list[str], whole: bool = False
) -> Iterator[Row]:
    """Turns a table's records into rows. `remarks` are about the whole table, and go with its next row."""
    positions = match_header(header, layouts, name)
    if positions is None:
        raise missing_columns(name, header, layouts)
    columns = {role: header[position].strip() for role, position in positions.items()}
    folded = [fold(cell) for cell in header]
    for place, cells in records:
        if not whole and not any(map(has_content, cells)):
            continue
        if not whole and [fold(str(cell or "")[:200]) for cell in cells[: len(header)]] == folded:
            remarks.append("the header that stands above this row is not data, and is skipped.")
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
        if len(cells) < len(header):
            row.remarks.append("the row has fewer cells than the header. The last columns are taken to be empty.")
        row.remarks.extend(remarks)
        remarks.clear()
        yield row


def wrong_width(place: str, cells: Sequence[Any], header: list[str]) -> UserError:
    return UserError(
        f"{place}: found {len(cells)} cells where the header has {len(header)}. Put quotes around a cell that holds "
        "the separator, and remove lines that are not data. If the file quotes 'like this', give --quote single."
    )


def above_header(lines: int) -> list[str]:
    return [f"the {lines} line(s) above the header are not read."] if lines else []
