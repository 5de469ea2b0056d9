"""Reads the input of `job.map`: the rows of tables, or files that are one row each."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from htctune.data.columns import ANY_COLUMNS, chosen_columns, fold, named
from htctune.data.corpus.file_shards import is_file_shard, unpacked
from htctune.data.formats.compressed import ending_of
from htctune.data.formats.files import FILE, LINE, READERS, read_document, read_file, read_options
from htctune.data.formats.json_rows import read_json, with_numbers
from htctune.data.formats.writers import Record, as_cell, require_writable
from htctune.data.remarks import Remarks
from htctune.data.rows import Row
from htctune.errors import UserError
from htctune.settings.mapping import MapSettings
from htctune.storage.archive import documents_in, fingerprint

PLACE = "htctune place"  # a shard's column that says where each row was, for messages
PATH = "path"  # the role of a row's own file
TEXT, DOCUMENTS = "text", (".txt", ".md")
TABLES = READERS.keys() - {".conll", ".conllu"}


@dataclass
class MapSurvey:
    rows: int
    columns: list[str]
    remarks: list[str]

    def kept_columns(self, wanted: list[str] | None) -> list[str]:
        return self.columns if wanted is None else chosen_columns(wanted, self.columns)


class MapInput:
    def __init__(self, settings: MapSettings, paths: list[Path]) -> None:
        self.settings, self.paths, self.name = settings, paths, settings.input_file
        self.options = read_options(settings.for_reading(), whole=True)
        self.has_files = settings.whole_files or is_file_shard(paths[0]) or self._has_no_table()
        self.tables = [] if self.has_files else paths
        self.is_parquet = {ending_of(path) for path in self.tables} == {".parquet"}
        self.spellings: dict[str, str] = {}
        self.first_header: set[str] = set()
        self.scratch: Path | None = None  # where a shard of files can be unpacked

    def pins(self) -> dict[str, str]:
        """Identifies the input. The function sees the name of a file that is a row, so that counts too."""
        names = ["" if path.is_dir() or is_file_shard(path) else str(path) for path in self.paths if self.has_files]
        return {"input": fingerprint(self.paths)} | (
            {"file names": xxhash.xxh64_hexdigest(ascii(names).encode())} if any(names) else {}
        )

    def __iter__(self) -> Iterator[Row]:
        for path in self.paths:
            yield from self._files_in(path) if self.has_files else self._rows_of(path)

    def survey(self, rows: Iterable[Row]) -> MapSurvey:
        """Checks and counts `rows`, which are all of the input or the first of it."""
        count = 0
        columns: Record = {}
        remarks = Remarks()
        for row in rows:
            count += 1
            columns |= row.record
            require_writable(row, len(columns))
            if row.remarks:
                remarks.add(row.place, row.remarks)
            if self.has_files:
                self.for_function(row, [])  # which refuses a text in another encoding
        if not count:
            raise UserError(f"{self.name} has no rows.")
        return MapSurvey(count, list(columns), remarks.summary()["remarks"])

    def describe(self, survey: MapSurvey) -> str:
        columns = ", ".join(repr(name[:40]) for name in survey.columns[:20])
        return f"{survey.rows:,} {'files, each of which is one row' if self.has_files else f'rows of {columns}'}"

    def size_of(self, row: Row) -> int:
        return 1 + (row.cells[PATH].stat().st_size if self.has_files else len(str(row.record)))

    def for_function(self, row: Row, columns: list[str]) -> Record:
        """Returns a copy of the row, which the function is free to change."""
        if not self.has_files:
            return _Cells({name: with_numbers(row.record.get(name)) for name in columns})
        path = row.cells[PATH]
        is_document = path.suffix.lower() in DOCUMENTS
        return {FILE: str(path)} | ({TEXT: read_document(path, self.options, -1)} if is_document else {})

    def _has_no_table(self) -> bool:
        """Refuses tables among other files, since either may be what was meant."""
        table = other = None
        for path in self.paths:
            for file in documents_in(path) if path.is_dir() else [path]:
                ending = ending_of(file)
                is_named_one = not path.is_dir() and (self.options.columns or self.options.separator)
                if is_named_one or (ending in TABLES and not (path.is_dir() and ending == ".txt")):
                    table = table or file
                else:
                    other = other or file
        if table and (other or self.paths[0].is_dir()):
            raise UserError(
                f"{self.name} has the table {table}. For the rows of tables, give a pattern that matches nothing "
                f"else, such as '{table.parent}/*{table.suffix}'. To take each file as one row, give --whole_files."
            )
        return not table

    def _files_in(self, path: Path) -> Iterator[Row]:
        if is_file_shard(path):
            assert self.scratch
            files: Iterable[tuple[str, str, Path]] = unpacked(path, self.scratch)
        elif path.is_dir():
            files = ((str(file), file.relative_to(path).as_posix(), file) for file in documents_in(path))
        else:
            files = [(str(path), str(path), path)]
        for place, name, file in files:
            yield Row(place, {PATH: file}, {}, {FILE: name})

    def _rows_of(self, path: Path) -> Iterator[Row]:
        ending, kept = ending_of(path), self.settings.keep_columns
        is_plain = ending == ".txt" and not (self.options.columns or self.options.separator)
        is_json = READERS.get(ending) is read_json  # whose rows may each have other keys
        has_header = not (is_json or ending == ".parquet")  # which the kept columns help to find
        layouts = [{TEXT: TEXT}] if is_plain else named(kept) if kept and has_header else ANY_COLUMNS
        names: list[str] = []
        for row in read_file(path, layouts, self.options):
            row.place = row.record.pop(PLACE, row.place)
            if is_plain and len(row.record) == 1:
                row.record = {FILE: str(path), LINE: int(row.place.rpartition(" ")[2])} | row.record
            elif ending in (".xlsx", ".dta", ".parquet") and not self.is_parquet:  # as a shard in JSON would have it
                row.record = {name: _as_in_json(cell) for name, cell in row.record.items()}
            if list(row.record) != names:
                if not (names or is_json or kept):
                    self._require_same_header(path, row)
                names = list(row.record)
                spelt = self._spelt_as_before(names)
            if spelt != names:
                row.record = dict(zip(spelt, row.record.values(), strict=True))
            yield row

    def _spelt_as_before(self, names: list[str]) -> list[str]:
        """Makes one column of `Text` in one file and `text` in another."""
        spelt = [self.spellings.setdefault(fold(name), name) for name in names]
        return spelt if len(set(spelt)) == len(names) else names

    def _require_same_header(self, path: Path, row: Row) -> None:
        header = {fold(name) for name in row.record if not re.fullmatch(r"column \d+", name)}
        self.first_header = self.first_header or header
        if header != self.first_header:
            raise UserError(
                f"{path} has other columns than the files before it: {', '.join(map(repr, row.record))}. Name them "
                "alike. If some files just have more columns, name those that all have in --keep_columns."
            )


class _Cells(dict):
    """A row in which a column is also found in another case or spacing, as everywhere in the kit."""

    def __missing__(self, name: str) -> object:
        for own in self:
            if isinstance(name, str) and fold(own) == fold(name):
                return self[own]
        raise KeyError(name)


def _as_in_json(cell: object) -> object:
    return cell if isinstance(cell, str | int | float | list | dict | None) else as_cell(cell)
