"""Copies the shards' results so that they read as one table. No job has seen the others' columns and types."""

import shutil
from pathlib import Path

from htctune.data.formats.writers import column_types, write_records
from htctune.errors import UserError
from htctune.storage.claim import sync
from htctune.storage.store import Store, run_folder


def copy_alike(results: dict[str, Path], targets: list[Path]) -> None:
    """`results` has each shard's file, by its run."""
    _require_same_keys(list(results))
    files = list(results.values())
    for result, target in zip(files, targets, strict=True):
        shutil.copyfile(result, target)
    if files[0].suffix == ".parquet":
        _widen_types(files, targets)
    for target in targets:
        sync(target)


def _require_same_keys(runs: list[str]) -> None:
    records = {run: Store(run_folder(run)).read_record() for run in runs}
    keys = {run: sorted(record.test.get("keys", [])) for run, record in records.items() if record}
    if other := next((run for run in keys if keys[run] != keys[runs[0]]), None):
        raise UserError(
            f"The answers of {runs[0]} have the keys {keys[runs[0]]}, but those of {other} have {keys[other]}. "
            "Let your function give every row the same keys, and give run= a new name."
        )


def _widen_types(files: list[Path], targets: list[Path]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema(column_types(files, [], pq.read_schema(files[0]).names))
    for file, target in zip(files, targets, strict=True):
        if pq.read_schema(file) != schema:
            records = (record for batch in pq.ParquetFile(file).iter_batches(256) for record in batch.to_pylist())
            write_records(target, records, schema.names, schema)
