"""Streams a run's data through the tokenizer into Arrow files, so that memory does not grow with it."""

import itertools
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from datasets import Dataset

from htctune.data.columns import MissingColumns
from htctune.data.encoder import Encoder
from htctune.data.examples import Example
from htctune.data.files import read_file
from htctune.data.hub_datasets import class_names, load_splits, read_split
from htctune.data.labels import Labels
from htctune.data.rows import Row
from htctune.data.sources import DataSource
from htctune.errors import UserError
from htctune.log import log
from htctune.settings import Settings
from htctune.settings.mistakes import needs_evaluations

T = TypeVar("T")
BATCH_ROWS, BATCH_CHARACTERS = 1000, 500_000
SAMPLE_SECONDS = 30  # a sample is taken on the access point, which allows only short work


@dataclass
class Counts:
    rows: int = 0  # kept
    tokens: int = 0
    longest: int = 0
    truncated: int = 0
    dropped_empty: int = 0
    dropped_no_target: int = 0  # truncation left nothing to train on
    first_dropped: str | None = None

    def describe(self, max_length: int) -> str:
        parts = [f"{self.rows:,} rows, {self.tokens:,} tokens", f"{self.truncated:,} truncated to {max_length}"]
        if self.dropped_empty:
            parts.append(f"{self.dropped_empty:,} dropped for an empty text, label or answer")
        if self.dropped_no_target:
            parts.append(f"{self.dropped_no_target:,} dropped with no answer left after truncation")
        return "; ".join(parts) + (f" (first dropped: {self.first_dropped})" if self.first_dropped else "")


@dataclass
class Data:
    train: Dataset
    validation: Dataset | None
    labels: list[str]
    summary: dict[str, Any]  # for the run's record


def prepare(settings: Settings, source: DataSource, encoder: Encoder, folder: Path, sample: int | None = None) -> None:
    """Fill the folder for `load_data`. With `sample`, only that many rows of each kind are tokenized."""
    task, name = encoder.task, f"the data set {settings.dataset_name}"
    layouts = task.layouts(settings)
    splits = load_splits(settings, source, streaming=bool(sample)) if settings.dataset_name else {}
    with advice_on_columns(task):
        declared = class_names(splits["train"], layouts, name) if splits else None
    labels = Labels(dict.fromkeys(declared or []))
    sees_all_labels = not (sample and splits)

    def rows(role: str) -> Iterator[Row]:
        if role not in source.files:
            return itertools.islice(read_split(splits[role], layouts, f"{name}, {role}"), sample)
        return (row for path in source.files[role] for row in read_file(path, layouts, settings.encoding))

    def examples(role: str, counts: Counts) -> Iterator[Example]:
        check_label = labels.require if role == "validation" and sees_all_labels else labels.learn
        with advice_on_columns(task):
            for row in rows(role):
                if example := task.example(row, settings.encoding):
                    if task.has_classes:
                        check_label(example)
                    yield example
                else:
                    counts.dropped_empty += 1
                    counts.first_dropped = counts.first_dropped or row.place

    summary: dict[str, Any] = {}
    for role in ("train", "validation"):
        if role in source.files or role in splits:
            counts = Counts()
            stream = examples(role, counts)
            _write(itertools.islice(stream, sample), encoder, folder / f"{role}.arrow", counts)
            unsampled = sum(1 for _ in while_there_is_time(stream))
            if next(stream, None):
                summary["is_partly_read"], sees_all_labels = True, False
            _require_rows(role, counts, encoder.max_length)
            summary[role] = asdict(counts) | ({"unsampled": unsampled} if sample else {})
    if task.has_classes and sees_all_labels:
        labels.check()
    summary |= {"labels": declared or labels.in_order(), "max_length": encoder.max_length}
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "chat_template").write_text(json.dumps(encoder.tokenizer.chat_template))


def load_data(folder: Path, settings: Settings, encoder: Encoder) -> Data:
    """Map the prepared files into memory, and hold out validation rows if there are none."""
    summary = json.loads((folder / "summary.json").read_text())
    encoder.tokenizer.chat_template = json.loads((folder / "chat_template").read_text())
    splits = {path.stem: Dataset.from_file(str(path)) for path in sorted(folder.glob("*.arrow"))}
    for role in splits:
        counts = Counts(**{name: value for name, value in summary[role].items() if name != "unsampled"})
        log.info(f"{role.capitalize()} data: {counts.describe(summary['max_length'])}.")

    train, validation = splits["train"], splits.get("validation")
    if validation is None and settings.validation_share and len(train) > 1:
        # The split follows --data_seed alone, so that runs with different --seed share their validation rows.
        order = np.random.RandomState(settings.trainer.get("data_seed", 42)).permutation(len(train))
        count = summary["held_out"] = min(max(1, round(len(train) * settings.validation_share)), len(train) - 1)
        validation, train = (train.select(np.sort(part), keep_in_memory=True) for part in np.split(order, [count]))
        log.info(f"Holding out {count:,} rows for validation.")
    if validation is None and needs_evaluations(settings, settings.trainer):
        raise UserError("Early stopping and the best model need validation data. Set validation_share above 0.")
    return Data(train, validation, summary["labels"], summary)


@contextmanager
def advice_on_columns(task: Any) -> Iterator[None]:
    try:
        yield
    except MissingColumns as error:
        raise UserError(f"{error} {task.column_advice}") from None


def while_there_is_time(rows: Iterable[T]) -> Iterator[T]:
    deadline = time.monotonic() + SAMPLE_SECONDS
    for row in rows:
        yield row
        if time.monotonic() > deadline:
            return


def arrow_schema(types: dict[str, str]) -> pa.Schema:
    """From names such as "string" and "list of int32"."""
    columns = {}
    for column, name in types.items():
        item = pa.type_for_alias(name.removeprefix("list of "))
        columns[column] = pa.list_(item) if name.startswith("list of ") else item
    return pa.schema(columns)


def _write(examples: Iterable[Example], encoder: Encoder, path: Path, counts: Counts) -> None:
    schema = arrow_schema(encoder.task.encoded_types)
    with pa.ipc.new_stream(str(path), schema) as writer:
        for batch in _batches(examples):
            kept = []
            for example, (row, is_truncated) in zip(batch, encoder.encode(batch), strict=True):
                if not (row["input_ids"] and encoder.task.targets([row])):
                    counts.dropped_no_target += 1
                    counts.first_dropped = counts.first_dropped or example.place
                    continue
                kept.append(row)
                counts.rows += 1
                counts.tokens += len(row["input_ids"])
                counts.longest = max(counts.longest, len(row["input_ids"]))
                counts.truncated += is_truncated
            if kept:
                writer.write_batch(pa.RecordBatch.from_pylist(kept, schema))


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch, characters = [], 0
    for example in examples:
        batch.append(example)
        characters += example.characters()
        if len(batch) == BATCH_ROWS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _require_rows(role: str, counts: Counts, max_length: int) -> None:
    if counts.rows:
        return
    if counts.dropped_no_target:
        raise UserError(f"No {role} row has any of its answer within {max_length} tokens. Raise --max_length.")
    raise UserError(f"The {role} data has no usable rows: each needs a text with a label, or an answer.")
