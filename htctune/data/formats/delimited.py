"""Reads CSV and TSV, as people and their spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from htctune.data.columns import ANY_COLUMNS, Layout, is_label_role, match_header, missing_columns, named
from htctune.data.formats.tables import HEADER_SEARCH_LINES, Records, above_header, own_columns, table_rows, wrong_width
from htctune.data.rows import MAX_LINE_CHARACTERS, ReadOptions, Row, as_text, read_lines
from htctune.errors import UserError

Parsed = Iterator[tuple[str, list[str], list[str]]]  # each row's place and cells, and the lines it was made from
QUOTED_HEADER = re.compile(r'"[^"]*"([\t ,;|]"[^"]*")*')


class _BrokenQuote(UserError):
    pass


def read_delimited(file: IO[bytes], name: str, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    text = as_text(file, options, newline="" if options.whole else None)  # "" leaves a cell's line breaks as they are
    top = list(itertools.islice(read_lines(text, name), HEADER_SEARCH_LINES))
    separators = options.separator or ("\t,;|" if ".tsv" in name.lower() else ",\t;|")
    is_quoted = bool(top and QUOTED_HEADER.fullmatch(top[0].rstrip()))  # as R writes it
    separators += " " * (is_quoted and not options.separator)
    quote = '"' if options.quote is None else options.quote

    if takes_any := layouts == ANY_COLUMNS:
        layouts = named(options.columns) if options.columns else own_columns(_top_cells(top, separators, quote), name)
    if options.columns:
        separator = _separator_for(len(options.columns), top, separators, quote, name)
        header, start, remarks, is_spaced = options.columns, 0, [], False
    else:
        number, separator = _find_header(top, separators, quote, layouts, name)
        header, start = _split(top[number], separator, quote), number + 1
        with suppress(_BrokenQuote):  # a column's name may have line breaks, as a form's questions do
            _, cells, lines = next(_records(text, name, number, skipinitialspace=True, **_dialect(separator, quote)))
            header, start = cells, number + len(lines)
        remarks = above_header(sum(1 for line in top[:number] if line.strip() and not line.startswith("sep=")))
        is_spaced = f"{separator} " in top[number] and not top[number].startswith(" ")
        header = [""] * _has_row_names(top[start:], len(header), separator, quote, is_quoted) + header

    def records(quote: str, escapes: bool = False) -> Parsed:
        return _records(text, name, start, escapes, skipinitialspace=is_spaced, **_dialect(separator, quote))

    # R writes a quote inside a cell as \", and many programs write TSV with no quoting at all.
    is_from_r, escapes = is_quoted and options.knows_exports, False
    if options.quote is None and (is_from_r or separator == "\t") and not _succeeds(records(quote)):
        escapes = is_from_r and _succeeds(records(quote, escapes=True))
        quote = "" if separator == "\t" and not escapes else quote
    positions = match_header(header, layouts, name) or {}
    texts = [position for role, position in positions.items() if is_from_r and not is_label_role(role)]
    parsed = _without_bare_na(records(quote, escapes), texts)
    rows = _with_sound_quotes(parsed, separator + " " * is_spaced, len(header), options)
    may_end_empty = options.refuses_ambiguous_rows and (takes_any or len(header) - 1 not in positions.values())
    checked = _of_even_width(rows, header, may_end_empty, keeps_empty=options.whole)
    yield from table_rows(checked, header, layouts, name, remarks, options)


def is_header(line: str, layouts: list[Layout]) -> bool:
    """Tells whether the first line of a .txt file names the columns of a table."""
    is_quoted = QUOTED_HEADER.fullmatch(line.rstrip())
    splits = (_split(line[:10_000], separator, '"') for separator in "\t,;|" + " " * bool(is_quoted))
    return any((is_quoted or cells[1:]) and match_header(cells, layouts, "The header") for cells in splits)


def _top_cells(top: list[str], separators: str, quote: str) -> list[list[str]]:
    """Splits the lines by the separator that most of them have. If none is in half of them, there is one column."""
    lines = [line for line in top if line.strip() and not line.startswith("sep=")]

    def evenness(separator: str) -> tuple[int, int]:
        widths = [len(_split(line, separator, quote)) for line in lines]
        if widths and widths[0] == 1:  # a title, or the only column, in whose prose a comma has a space after it
            widths = [len(_split(line.replace(f"{separator} ", ""), separator, quote)) for line in lines]
        return max(((widths.count(width), width) for width in widths if width > 1), default=(0, 0))

    separator = max(separators, key=evenness)
    cells = [_split(line, separator, quote) for line in lines]
    return cells if cells and (cells[0][1:] or 2 * evenness(separator)[0] >= len(lines)) else cells[:1]


def _has_row_names(lines: list[str], width: int, separator: str, quote: str, is_quoted: bool) -> bool:
    """Tells whether each row begins with a name or number for which the header has no cell, as in R's write.table."""
    whole_lines = itertools.takewhile(lambda line: line.count('"') % 2 == 0, (x.replace('\\"', "") for x in lines))
    rows = [_split(line, separator, quote) for line in whole_lines if line.strip()]
    names = {cells[0] for cells in rows if len(cells) == width + 1 and (is_quoted or cells[0].isdigit())}
    return len(names) == len(rows) and any(cells[-1].strip() for cells in rows)


def _find_header(top: list[str], separators: str, quote: str, layouts: list[Layout], name: str) -> tuple[int, str]:
    """Finds the header's line and separator: the first that reveal the columns. A title may precede the header."""
    for number, line in enumerate(top):
        for separator in sorted(separators, key=line.count, reverse=True):
            if match_header(_split(line, separator, quote), layouts, name):
                return number, separator

    def evenness(separator: str) -> tuple[int, int]:
        widths = [len(_split(line, separator, quote)) for line in top]
        return (widths.count(widths[0]), widths[0]) if widths and widths[0] > 1 else (0, 0)

    separator = max(separators, key=evenness)
    first, *rest = [_split(line, separator, quote) for line in top] or [[]]
    error = missing_columns(name, first, layouts)
    # No column is named as one of its own cells is.
    is_row = any(cell.strip() and cell == own for row in rest for cell, own in zip(first, row, strict=False))
    error.has_header = False if is_row else None
    raise error


def _separator_for(width: int, top: list[str], separators: str, quote: str, name: str) -> str:
    """Picks the separator that gives most of the first lines `width` cells."""
    fitting = {each: sum(len(_split(line, each, quote)) == width for line in top) for each in separators}
    best = max(separators, key=fitting.__getitem__)
    if top and not fitting[best]:
        raise UserError(
            f"{name}, line 1: --columns names {width} column(s), but no line has that many cells. "
            "Name all of the file's columns, in order, and give --separator if it is an unusual one."
        )
    return best


def _records(text: IO[str], name: str, start: int, escapes: bool = False, **dialect: Any) -> Parsed:
    lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in itertools.islice(read_lines(text, name), start, None):
            lines.append(line)
            yield line.replace('\\"', '""') if escapes else line

    reader = csv.reader(remembered(), strict=True, **dialect)
    place = f"{name}, line {start + 1}"
    try:
        for cells in reader:
            yield place, cells, lines
            lines.clear()
            place = f"{name}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise _BrokenQuote(
            f"{place}: a quoted cell does not end properly ({error}). Put the whole cell in quotes, and write each "
            'quote inside it twice (""). If quotes are just characters in this file, give --quote none.'
        ) from None


def _without_bare_na(records: Parsed, positions: list[int]) -> Parsed:
    """Empties a text that is missing. R quotes each text, and writes a missing one as NA without quotes."""
    for place, cells, lines in records:
        for position in positions:
            if cells[position : position + 1] == ["NA"] and '"NA"' not in "".join(lines):
                cells[position] = ""
        yield place, cells, lines


def _with_sound_quotes(records: Parsed, separator: str, width: int, options: ReadOptions) -> Records:
    """Yields the records, and refuses a quote that was meant as a character, and swallows the rows up to the next."""
    for place, cells, lines in records:
        may_swallow = len(lines) > 1 and options.quote is None and options.refuses_ambiguous_rows
        if may_swallow and _are_whole_rows(lines, separator, width):
            raise UserError(
                f"{place}: a quote here joins {len(lines)} lines into one cell, but each of them looks like a row. "
                "If they are rows, give --quote none. If they are one cell, give --quote double."
            )
        yield place, cells


def _of_even_width(records: Records, header: list[str], may_end_empty: bool, keeps_empty: bool) -> Records:
    first = None  # spare separators are harmless if every row has them
    for place, cells in records:
        if not "".join(cells).strip():
            if keeps_empty and (len(cells) > 1 or len(header) == 1):  # among several columns, a blank line is no row
                yield place, [*cells, *[""] * (len(header) - len(cells))]
            continue
        beyond = cells[len(header) :]
        if "".join(beyond).strip():
            raise wrong_width(place, cells, header)
        # A separator inside a text pushes an empty last cell beyond the header, and all others one column along.
        first = first or (place, cells)
        if may_end_empty and len(beyond) != len(first[1][len(header) :]):
            raise wrong_width(*max(first, (place, cells), key=lambda row: len(row[1])), header)
        yield place, cells


def _are_whole_rows(lines: list[str], separator: str, width: int) -> bool:
    rows = [line for line in lines if line.strip()]
    is_prose = separator != "\t" and any(f"{separator} " in line for line in rows)
    if is_prose or any('""' in line for line in rows):  # only a program that quotes would double a quote
        return False
    return len(rows) > 1 and width > 1 and all(line.count(separator) == width - 1 for line in rows)


def _succeeds(records: Iterator[Any]) -> bool:
    try:
        return all(records)
    except _BrokenQuote:
        return False


def _split(line: str, separator: str, quote: str) -> list[str]:
    return next(csv.reader([line], skipinitialspace=True, **_dialect(separator, quote)), [])


def _dialect(separator: str, quote: str) -> dict[str, Any]:
    return {"delimiter": separator} | ({"quotechar": quote} if quote else {"quoting": csv.QUOTE_NONE})
