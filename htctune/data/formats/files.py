"""Reads data files one row at a time."""

import gzip
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from htctune.data.columns import Layout, MissingColumns
from htctune.data.formats.conll import looks_tagged, read_conll, wants_words
from htctune.data.formats.delimited import read_delimited
from htctune.data.formats.json_rows import read_json
from htctune.data.formats.parquet import read_parquet
from htctune.data.formats.workbooks import read_workbook
from htctune.data.rows import ReadOptions, Row, as_text, read_lines
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.storage.migrations import NEW_RUN, Rules


def read_options(settings: Settings, rules: Rules = NEW_RUN) -> ReadOptions:
    return ReadOptions(
        settings.columns,
        *settings.table_characters(),
        encoding=settings.encoding,
        decoding_errors=rules.decoding_errors,
        refuses_ambiguous_rows=rules.refuses_ambiguous_rows,
    )


def refuse_idle_options(settings: Settings, paths: list[Path], layouts: list[Layout]) -> None:
    """Refuses a setting that would do nothing for these files."""
    options = read_options(settings)
    readers = {_reader_for(path, options, layouts) for path in paths}
    needs_a_table = settings.quote or (settings.separator and read_conll not in readers)
    if needs_a_table and read_delimited not in readers:
        raise UserError("--separator and --quote are for text tables, such as .csv and .tsv. Leave them out.")
    if settings.columns and not readers & TAKE_A_TABLE:
        raise UserError(
            "--columns is for tables with no header. Choose among this data's with --text_column and the like."
        )


def read_file(path: Path, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    reader = _reader_for(path, options, layouts)
    try:
        with gzip.open(path) if path.name.lower().endswith(".gz") else path.open("rb") as file:
            yield from reader(file, str(path), layouts, options)
    except UnicodeError as error:
        near = (
            f", near {error.object[max(0, error.start - 30) : error.end + 10]!r}"
            if isinstance(error, UnicodeDecodeError)
            else ""
        )
        raise UserError(
            f"{path}{near}: the text is not {options.encoding.upper()}. Save the file as UTF-8, or name its encoding: "
            "--encoding cp1252 for Excel's plain CSV, --encoding utf-16 for its Unicode text."
        ) from None
    except (OSError, EOFError, ValueError, RuntimeError, OverflowError, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {error}. Is it whole, and of the kind its name says?") from None


def _reader_for(path: Path, options: ReadOptions, layouts: list[Layout]) -> Callable[..., Iterator[Row]]:
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    reader = READERS.get(ending)
    may_be_conll = reader is None or (options.guesses_conll and ending in (".txt", ".tsv"))  # it has no settled ending
    if wants_words(layouts) and may_be_conll:
        return read_conll
    if reader in (None, _read_text) and (options.columns or options.separator):
        return read_delimited
    if reader is None:
        raise UserError(
            f"{path}: unknown kind of file. Use {', '.join(READERS)}, with or without .gz. "
            "For a text table by another name, give --separator."
        )
    return reader


def _read_text(file: IO[bytes], name: str, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    fitting = [layout for layout in layouts if layout.keys() in ({"text"}, {"prompt"}, {"words"})]
    if not fitting:
        wanted = " and ".join(map(repr, layouts[0].values()))
        raise MissingColumns(f"{name}: plain text has no columns {wanted}. If it is a table, give --separator.")
    text = as_text(file, options)
    if wants_words(layouts) and looks_tagged(read_lines(text, name)):
        raise UserError(
            f"{name} would be read as a text on each line, but looks like CoNLL. Let its name end in .conll."
        )
    for number, line in enumerate(read_lines(text, name), 1):
        if line.strip() or options.whole:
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
