"""Reads data files one row at a time, and only the columns that are used."""

import gzip
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from htctune.data.columns import Layout, MissingColumns
from htctune.data.json_rows import read_json
from htctune.data.rows import Row, as_text, read_lines, wrong_encoding
from htctune.data.tables import read_delimited, read_parquet, read_workbook
from htctune.errors import UserError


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


def _read_text(file: IO[bytes], name: str, layouts: list[Layout], encoding: str) -> Iterator[Row]:
    if not any(layout.keys() == {"text"} for layout in layouts):
        wanted = " and ".join(map(repr, layouts[0].values()))
        raise MissingColumns(f"{name}: plain text has no columns {wanted}. If it is a table, name it .csv or .tsv.")
    for number, line in enumerate(read_lines(as_text(file, encoding), name), 1):
        if line.strip():
            yield Row(f"{name}, line {number}", {"text": line.removesuffix("\n")}, {"text": "text"})


READERS: dict[str, Callable[[Any, str, list[Layout], str], Iterator[Row]]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
    ".txt": _read_text,
}
