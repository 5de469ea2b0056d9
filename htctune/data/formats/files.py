"""Reads data files one row at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from htctune.data.columns import Layout, MissingColumns
from htctune.data.formats.compressed import OPENERS, ending_of, open_file
from htctune.data.formats.conll import looks_tagged, read_conll, wants_words
from htctune.data.formats.delimited import is_header, read_delimited
from htctune.data.formats.json_rows import read_json
from htctune.data.formats.parquet import read_parquet
from htctune.data.formats.stata import read_stata
from htctune.data.formats.workbooks import read_workbook
from htctune.data.rows import MAX_LINE_CHARACTERS, ReadOptions, Row, as_text, read_lines
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.storage.archive import documents_in
from htctune.storage.migrations import NEW_RUN, Rules

FILE, LINE = "file", "line"  # the columns that say where a row came from
TEXT_ROLES = {"text", "prompt", "words"}
SPLITS = ("train", "training", "test", "dev", "val", "valid", "validation")


def read_options(settings: Settings, rules: Rules = NEW_RUN, whole: bool = False) -> ReadOptions:
    return ReadOptions(
        settings.columns,
        *settings.table_characters(),
        encoding=settings.encoding,
        decoding_errors=rules.decoding_errors,
        refuses_ambiguous_rows=rules.refuses_ambiguous_rows,
        knows_exports=rules.knows_exports,
        whole=whole,
        all_columns=whole,
    )


def refuse_idle_options(settings: Settings, paths: list[Path], layouts: list[Layout]) -> None:
    """Refuses a setting that would do nothing for these files."""
    options = read_options(settings)
    readers = {_reader_for(path, options, layouts) for path in paths if not path.is_dir()}
    needs_a_table = settings.quote or (settings.separator and read_conll not in readers)
    if needs_a_table and read_delimited not in readers:
        raise UserError("--separator and --quote are for text tables, such as .csv and .tsv. Leave them out.")
    if settings.columns and not readers & TAKE_A_TABLE:
        raise UserError(
            "--columns is for tables with no header. Choose among this data's with --text_column and the like."
        )


def read_file(path: Path, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    if path.is_dir():
        yield from _read_folder(path, layouts, options)
        return
    reader = _reader_for(path, options, layouts)
    with _opened(path, options) as file:
        yield from reader(file, str(path), layouts, options)


@contextmanager
def _opened(path: Path, options: ReadOptions) -> Iterator[IO[bytes]]:
    try:
        with open_file(path) as file:
            yield file
    except (UserError, MemoryError):
        raise
    except UnicodeError as error:
        near = (
            f", near {error.object[max(0, error.start - 30) : error.end + 10]!r}"
            if isinstance(error, UnicodeDecodeError)
            else ""
        )
        raise UserError(
            f"{path}{near}: the text is not {options.encoding.upper()}. Save the file as UTF-8, or name its encoding: "
            "--encoding cp1252 for Excel's plain CSV in a Western European language, --encoding utf-16 for its Unicode "
            "text. A wrong encoding may give wrong letters without an error."
        ) from None
    except Exception as error:  # each library has its own errors for a damaged file
        raise UserError(f"Cannot read {path}: {error}. Is it whole, and of the kind its name says?") from None


def _reader_for(path: Path, options: ReadOptions, layouts: list[Layout]) -> Callable[..., Iterator[Row]]:
    ending = ending_of(path)
    reader = READERS.get(ending)
    may_be_conll = reader is None or (options.guesses_conll and ending in (".txt", ".tsv"))  # it has no settled ending
    if wants_words(layouts) and may_be_conll:
        return read_conll
    if reader in (None, _read_text) and (options.columns or options.separator):
        return read_delimited
    if reader is None:
        raise UserError(
            f"{path}: unknown kind of file. Use {', '.join(READERS)}, perhaps compressed as {', '.join(OPENERS)}. "
            "For a text table by another name, give --separator."
        )
    return reader


def _read_text(file: IO[bytes], name: str, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    text = as_text(file, options)
    if options.knows_exports and is_header(next(read_lines(text, name), ""), layouts):  # Excel and R save tables so
        yield from read_delimited(file, name, layouts, options)
        return
    layout = _layout_among(layouts, TEXT_ROLES, f"{name}: plain text", "If it is a table, give --separator.")
    if wants_words(layouts) and looks_tagged(read_lines(text, name)):
        raise UserError(
            f"{name} would be read as a text on each line, but looks like CoNLL. Let its name end in .conll."
        )
    for number, line in enumerate(read_lines(text, name), 1):
        if line.strip() or options.whole:
            yield Row.of(f"{name}, line {number}", dict.fromkeys(layout.values(), line.removesuffix("\n")), layout)


def _read_folder(folder: Path, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    """Reads each file as one text, whose label is the subfolder that it lies in."""
    for path in documents_in(folder):
        if READERS.get(ending := ending_of(path), _read_text) is not _read_text:
            raise UserError(f"{path} is not a plain document. To read such files, give a pattern: '{folder}/*{ending}'")
        if ending in (".pdf", ".doc", ".docx", ".odt", ".rtf"):
            raise UserError(f"{path} is not plain text. Convert the documents to .txt, as pandoc and pdftotext do.")
        *subfolders, _ = (name := path.relative_to(folder)).parts
        if subfolders[1:] and subfolders[0].lower() in SPLITS and not options.whole:
            raise UserError(f"{folder} has the subfolder {subfolders[0]}, which is no class. Name one such subfolder.")
        layout = _layout_among(layouts, {*TEXT_ROLES, "label"}, f"{folder}: a folder of documents", "Give a table.")
        text = read_document(path, options)
        cells = {column: "".join(subfolders[:1]) if role == "label" else text for role, column in layout.items()}
        yield Row.of(str(path), {FILE: name.as_posix()} | cells, layout)


def read_document(path: Path, options: ReadOptions, most_characters: int = MAX_LINE_CHARACTERS) -> str:
    with _opened(path, options) as file:
        return as_text(file, options).read(most_characters)


def _layout_among(layouts: list[Layout], roles: set[str], what: str, advice: str) -> Layout:
    """Finds the columns for a source that has no header, and can fill only these roles."""
    if fitting := [layout for layout in layouts if layout.keys() <= roles]:
        return max(reversed(fitting), key=len)
    raise MissingColumns(f"{what} has no columns {' and '.join(map(repr, layouts[0].values()))}. {advice}")


READERS: dict[str, Callable[..., Iterator[Row]]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
    ".dta": read_stata,
    ".txt": _read_text,
    ".conll": read_conll,
    ".conllu": read_conll,
}
TAKE_A_TABLE = {read_delimited, read_workbook, read_conll}
