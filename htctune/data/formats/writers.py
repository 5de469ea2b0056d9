"""Writes rows as CSV, JSON Lines or Parquet, with each cell as it was read."""

import base64
import csv
import itertools
import json
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from htctune.data.formats.json_rows import Number, with_numbers
from htctune.data.rows import Row, no_text
from htctune.errors import UserError

Record = dict[str, Any]  # a row's cells, by column
MAX_COLUMNS = 10_000
HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can hold one, but no file can be written with it
GROUP_ROWS = 2000  # that Parquet writes at a time
FORMULA = re.compile(r"'*[=+\-@\t\r]")  # also after apostrophes, so that the escape can be undone
SIGNED_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # at which some readers would split a row


def require_writable(row: Row, columns: int) -> None:
    """Refuses a row that could be read, but not written. `columns` counts those of all rows so far."""
    if columns > MAX_COLUMNS:
        raise UserError(f"{row.place}: the rows have over {MAX_COLUMNS:,} different columns. Remove some.")
    for name, cell in row.record.items():
        if not (text := name + as_cell(cell)).isascii() and HALF_CHARACTER.search(text):
            raise no_text(row.place_of(name))


def write_records(path: Path, records: Iterable[Record], columns: list[str], schema: Any = None) -> None:
    """Writes the records in the format that the path's ending names. Parquet needs a schema."""
    if path.suffix == ".parquet":
        _write_parquet(path, records, schema)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(as_json(record).translate(LINE_ENDS) + "\n" for record in records)
            return
        writer = csv.writer(file)
        writer.writerow(map(not_a_formula, columns))
        writer.writerows([not_a_formula(as_cell(record[name])) for name in columns] for record in records)


def not_a_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if FORMULA.match(text) and not SIGNED_NUMBER.fullmatch(text) else text


def as_cell(value: Any) -> str:
    if type(value) is str:
        return value
    if isinstance(value, list | tuple | dict | bool | array):
        return as_json(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return "" if value is None or value != value else str(value)


def as_json(value: Any) -> str:
    """Returns the value as JSON. Unlike `json.dumps`, it keeps a number as it was typed."""
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):  # which JSON lacks
        return "null" if math.isnan(value) else f'"{value}"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(name))}: {as_json(cell)}" for name, cell in value.items()) + "}"
    if isinstance(value, array) and math.isfinite(sum(value)):
        return str(value.tolist())
    if isinstance(value, list | tuple | array):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return _encode(value)


_encode = json.JSONEncoder(ensure_ascii=False, default=as_cell).encode


def arrow_schema(types: dict[str, str]) -> Any:
    """Makes a schema from type names such as "string" and "list of int32"."""
    import pyarrow as pa

    def kind(name: str) -> Any:
        return pa.list_(kind(name.removeprefix("list of "))) if name.startswith("list of ") else pa.type_for_alias(name)

    return pa.schema({column: kind(name) for column, name in types.items()})


def column_types(files: list[Path], records: Iterable[Record], columns: list[str]) -> dict[str, Any]:
    """Returns each column's type for Parquet: the one that the files declare, or else one that fits the cells."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = dict.fromkeys(columns, pa.null())
    if all(path.suffix.lower() == ".parquet" for path in files):
        for declared in (field for path in files for field in pq.read_schema(path) if field.name in types):
            types[declared.name] = _wider(types[declared.name], declared.type)
        columns = [name for name in columns if types[name] == pa.null()]  # which the kit has added
    for group, name in ((group, name) for group in _groups(records if columns else []) for name in columns):
        types[name] = _wider(types[name], _type_of([record.get(name) for record in group]))
    return types


def _type_of(cells: list[Any]) -> Any:
    import pyarrow as pa

    vectors = [cell for cell in cells if cell is not None]
    if vectors and all(isinstance(cell, array) for cell in vectors):
        number = pa.float32() if all(vector.typecode == "f" for vector in vectors) else pa.float64()
        return pa.list_(number, len(vectors[0]) if len(set(map(len, vectors))) == 1 else -1)
    try:
        return pa.array(list(map(_for_arrow, cells))).type
    except (pa.ArrowException, OverflowError):
        return pa.string()


def _wider(one: Any, other: Any) -> Any:
    """Returns a type that holds both. Cells of mixed kinds become text."""
    import pyarrow as pa

    try:
        return pa.unify_schemas([pa.schema({"": one}), pa.schema({"": other})], promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()


def _for_arrow(cell: Any) -> Any:
    return cell.tolist() if isinstance(cell, array) else with_numbers(cell)


def _write_parquet(path: Path, records: Iterable[Record], schema: Any) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def typed(cell: Any, kind: Any) -> Any:
        return as_cell(cell) if kind == pa.string() and cell is not None else _for_arrow(cell)

    def column(group: list[Record], name: str, kind: Any) -> Any:
        return pa.array((typed(record[name], kind) for record in group), kind, size=len(group))

    try:
        with pq.ParquetWriter(path, schema) as writer:
            for group in _groups(records):
                writer.write_table(pa.table([column(group, field.name, field.type) for field in schema], schema=schema))
    except pa.ArrowException as error:
        raise UserError(f"Parquet cannot hold these cells as they are: {error}. Give --output_format jsonl.") from None


def _groups(records: Iterable[Record]) -> Iterator[list[Record]]:
    records = iter(records)
    while group := list(itertools.islice(records, GROUP_ROWS)):
        yield group
