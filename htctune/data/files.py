"""Reads data files one row at a time."""

import gzip
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from htctune.data.columns import Layout, MissingColumns
from htctune.data.conll import looks_tagged, read_conll, wants_words
from htctune.data.delimited import read_delimited
from htctune.data.json_rows import read_json
from htctune.data.parquet import read_parquet
from htctune.data.rows import USUAL_TABLE, Row, Table, as_text, read_lines, wrong_encoding
from htctune.data.workbooks import read_workbook
from htctune.errors import UserError
from htctune.settings import Settings


def table_of(settings: Settings, paths: list[Path], layouts: list[Layout]) -> Table:
    """Refuses a setting that would do nothing for these files."""
    table = Table(settings.columns, *settings.table_characters(), doubts=settings.old_run is None)
    readers = {_reader_for(path, table, layouts) for path in paths}
    needs_a_table = settings.quote or (settings.separator and read_conll not in readers)
    if needs_a_table and read_delimited not in readers:
        raise UserError("--separator and --quote are for text tables, such as .csv and .tsv. Leave them out.")
    if settings.columns and not readers & TAKE_A_TABLE:
        raise UserError(
            "--columns is for tables with no header. Choose among this data's with --text_column and the like."
        )
    return table


def read_file(path: Path, layouts: list[Layout], encoding: str, table: Table = USUAL_TABLE) -> Iterator[Row]:
    reader = _reader_for(path, table, layouts)
    try:
        with gzip.open(path) if path.name.lower().endswith(".gz") else path.open("rb") as file:
            yield from reader(file, str(path), layouts, encoding, table)
    except UnicodeError:
        raise wrong_encoding(str(path), encoding) from None
    except (OSError, EOFError, ValueError, RuntimeError, OverflowError, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {error}. Is it whole, and of the kind its name says?") from None


def _reader_for(path: Path, table: Table, layouts: list[Layout]) -> Callable[..., Iterator[Row]]:
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    reader = READERS.get(ending)
    may_be_conll = reader is None or (table.guesses_conll and ending in (".txt", ".tsv"))  # it has no settled ending
    if wants_words(layouts) and may_be_conll:
        return read_conll
    if reader in (None, _read_text) and (table.columns or table.separator):
        return read_delimited
    if reader is None:
        raise UserError(
            f"{path}: unknown kind of file. Use {', '.join(READERS)}, with or without .gz. "
            "For a text table by another name, give --separator."
        )
    return reader


def _read_text(file: IO[bytes], name: str, layouts: list[Layout], encoding: str, table: Table) -> Iterator[Row]:
    fitting = [layout for layout in layouts if layout.keys() in ({"text"}, {"prompt"}, {"words"})]
    if not fitting:
        wanted = " and ".join(map(repr, layouts[0].values()))
        raise MissingColumns(f"{name}: plain text has no columns {wanted}. If it is a table, give --separator.")
    text = as_text(file, encoding)
    if wants_words(layouts) and looks_tagged(read_lines(text, name)):
        raise UserError(
            f"{name} would be read as a text on each line, but looks like CoNLL. Let its name end in .conll."
        )
    for number, line in enumerate(read_lines(text, name), 1):
        if line.strip() or table.whole:
            yield Row.of(
                f"{name}, line {number}", dict.fromkeys(fitting[-1].values(), line.removesuffix("\n")), fitting[-1]
            )


READERS: dict[str, Callable[..., Iterator[Row]]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
    ".txt": _read_text,
    ".conll": read_conll,
}
TAKE_A_TABLE = {read_delimited, read_workbook, read_conll}
