"""Writes rows as CSV, JSON Lines or Parquet, with each cell as it was read."""

import base64
import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from htctune.data.formats.json_rows import Number, with_numbers
from htctune.errors import UserError

Record = dict[str, Any]  # a row's cells, by column
GROUP_ROWS = 2000  # that Parquet writes at a time
FORMULA = re.compile(r"'*[=+\-@\t\r]")  # also after apostrophes, so that the escape can be undone
SIGNED_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # at which some readers would split a row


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
    if isinstance(value, list | tuple | dict | bool):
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
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=as_cell)


def arrow_schema(types: dict[str, str]) -> Any:
    """Makes a schema from type names such as "string" and "list of int32"."""
    import pyarrow as pa

    def kind(name: str) -> Any:
        return pa.list_(kind(name.removeprefix("list of "))) if name.startswith("list of ") else pa.type_for_alias(name)

    return pa.schema({column: kind(name) for column, name in types.items()})


def column_types(files: list[Path], records: Iterable[Record], columns: list[str]) -> dict[str, Any]:
    """Returns each column's type for Parquet: the one that the files declare, or else one that fits the cells.

    Cells of mixed kinds become text.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    def widen(name: str, kind: Any) -> None:
        schemas = [pa.schema({name: each}) for each in (types[name], kind)]
        try:
            types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(name).type
        except pa.ArrowException:
            types[name] = pa.string()

    types = dict.fromkeys(columns, pa.null())
    if all(path.suffix.lower() == ".parquet" for path in files):
        for declared in (field for path in files for field in pq.read_schema(path) if field.name in types):
            widen(declared.name, declared.type)
        columns = [name for name in columns if types[name] == pa.null()]  # which the kit has added
    for group, name in ((group, name) for group in _groups(records if columns else []) for name in columns):
        try:
            widen(name, pa.array([with_numbers(record.get(name)) for record in group]).type)
        except (pa.ArrowException, OverflowError):
            types[name] = pa.string()
    return types


def _write_parquet(path: Path, records: Iterable[Record], schema: Any) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def typed(cell: Any, kind: Any) -> Any:
        return as_cell(cell) if kind == pa.string() and cell is not None else with_numbers(cell)

    try:
        with pq.ParquetWriter(path, schema) as writer:
            for group in _groups(records):
                cells = {field.name: [typed(record[field.name], field.type) for record in group] for field in schema}
                writer.write_table(pa.table(cells, schema))
    except pa.ArrowException as error:
        raise UserError(f"Parquet cannot hold these cells as they are: {error}. Give --output_format jsonl.") from None


def _groups(records: Iterable[Record]) -> Iterator[list[Record]]:
    records = iter(records)
    while group := list(itertools.islice(records, GROUP_ROWS)):
        yield group
