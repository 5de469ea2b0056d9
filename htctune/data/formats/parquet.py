"""Reads Parquet files."""

from collections.abc import Iterator
from typing import IO, Any

from htctune.data.columns import Layout, find_columns, is_side_column
from htctune.data.rows import ReadOptions, Row, without_nulls
from htctune.errors import UserError

MAX_BYTES_PER_ROW = 4_000_000  # the longest text that is allowed, at four bytes for each character


def read_parquet(file: IO[bytes], name: str, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = parquet.schema_arrow.names
        columns = find_columns(names, layouts, name)
        _refuse_huge_cells(parquet.metadata, columns, name)
        needed = [each for each in names if options.all_columns or each in columns.values() or is_side_column(each)]
        records = (record for batch in parquet.iter_batches(256, columns=needed) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            for column in columns.values():
                if isinstance(record[column], bytes):
                    record[column] = record[column].decode(options.encoding)
            row = Row.of(f"{name}, row {number}", dict.fromkeys(names) | without_nulls(record), columns)
            row.record.update(record)  # with its nulls
            yield row
    except pyarrow.ArrowException as error:
        raise UserError(f"Cannot read {name}: {error}. Is it whole, and of the kind its name says?") from None


def _refuse_huge_cells(metadata: Any, columns: Layout, name: str) -> None:
    """Refuses a group of rows whose size shows that a text is too long. Parquet states no size for a single cell."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            is_used = any(f"{column.path_in_schema}.".startswith(f"{used}.") for used in columns.values())
            if is_used and column.total_uncompressed_size > MAX_BYTES_PER_ROW * (group.num_rows + 1):
                raise UserError(
                    f"{name}, rows {first} to {first + group.num_rows - 1}, column {column.path_in_schema!r}: "
                    "a text is over the limit of 1,000,000 characters. Split it."
                )
        first += group.num_rows
