"""Streams a run's data through the tokenizer into Arrow files, so that memory does not grow with it."""

import itertools
import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from datasets import Dataset

from htctune.data import split, validation
from htctune.data.encoder import Encoder
from htctune.data.examples import Example
from htctune.data.model_facts import adapter_needs_its_base, merges_adapter
from htctune.data.reader import Reader
from htctune.data.remarks import Counts, Remarks, describe_columns
from htctune.data.rows import lengths
from htctune.data.sources import DataSource
from htctune.data.trained import note_training
from htctune.data.writers import arrow_schema
from htctune.errors import UserError
from htctune.log import log
from htctune.settings import Settings
from htctune.settings.mistakes import needs_evaluations

T = TypeVar("T")
BATCH_ROWS, BATCH_CHARACTERS = 1000, 500_000
SAMPLE_SECONDS = 30  # a sample is taken on the access point, which allows only short work


@dataclass
class Data:
    train: Dataset
    validation: Dataset | None
    labels: list[str]
    summary: dict[str, Any]  # for the run's record
    keys: dict[str, np.ndarray] = field(default_factory=dict)  # of the rows in "train" and in "validation"


def prepare(settings: Settings, source: DataSource, encoder: Encoder, folder: Path, sample: int | None = None) -> None:
    """Fill the folder for `load_data`. With `sample`, only that many rows of each kind are tokenized."""
    reader = Reader(settings, source, encoder.task, sample)
    summary: dict[str, Any] = {}
    for role in reader.roles:
        counts = Counts()
        stream = reader.examples(role, counts)
        _write(itertools.islice(stream, sample), encoder, folder / f"{role}.arrow", counts, reader.remarks)
        unsampled = 0
        for example in while_there_is_time(stream):
            reader.remarks.add(example.place, example.remarks)
            unsampled += 1
        if next(stream, None):
            summary["is_partly_read"], reader.sees_all_labels = True, False
        _require_rows(role, counts, encoder.max_length)
        summary[role] = asdict(counts) | ({"unsampled": unsampled} if sample else {})
    summary |= reader.summary() | {"max_length": encoder.max_length, "end_token": encoder.end_token}
    if settings.system_prompt and not encoder.end_token:
        raise UserError("--system_prompt would do nothing: plain text has no turns. Leave it out.")
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "chat_template").write_text(json.dumps(encoder.tokenizer.chat_template))


def load_data(folder: Path, settings: Settings, encoder: Encoder) -> Data:
    """Map the prepared files into memory, and hold out validation rows if there are none."""
    summary = json.loads((folder / "summary.json").read_text())
    remarks = summary.setdefault("remarks", [])
    encoder.tokenizer.chat_template = json.loads((folder / "chat_template").read_text())
    if summary.get("end_token"):  # so that the delivered model stops where its answers do
        encoder.tokenizer.eos_token = summary["end_token"]
    encoder.is_chat = bool(summary.get("end_token"))
    note_training(encoder.tokenizer, settings, encoder.is_chat, encoder.model.pin)
    is_adapter = settings.lora_rank and not merges_adapter(settings, encoder.task, encoder.model)
    if is_adapter and encoder.task.writes_text and adapter_needs_its_base(encoder.model, encoder.tokenizer):
        remarks.append(
            "The chat template or the end token is not the base model's, and an adapter alone cannot tell `pipeline` "
            "so. The delivered folder will hold the base's weights too, and be as large as they are."
        )
    if settings.old_run:
        remarks += _compare_with_first_start(summary, settings.old_run)
    splits = {path.stem: Dataset.from_file(str(path)) for path in sorted(folder.glob("*.arrow"))}
    keys = {path.stem: split.read_keys(path.read_bytes()) for path in folder.glob("*.keys")}
    for role in splits:
        counts = Counts(**{name: value for name, value in summary[role].items() if name != "unsampled"})
        log.info(f"{role.capitalize()} data: {counts.describe(summary['max_length'])}.")
    if "columns" in summary:
        log.info(describe_columns(summary))

    data = Data(splits["train"], splits.get("validation"), summary["labels"], summary, keys)
    if "validation" in keys:
        validation.note_leaks(keys, summary, settings)
    if data.validation is None and (settings.folds or (settings.validation_share and len(data.train) > 1)):
        _hold_out(data, settings)
    if not summary["train"].get("unsampled"):
        remarks += encoder.task.check_rows(splits["train"], encoder.config)
    if "validation" in splits and "label" in data.train.features and not summary["validation"].get("unsampled"):
        remarks += encoder.task.check_labels(splits["validation"]["label"], "validation")
    for remark in remarks:
        log.warning(remark)
    if data.validation is None and needs_evaluations(settings, settings.trainer):
        raise UserError(
            "Early stopping and the best model need validation data. Give validation_file or validation_share."
        )
    return data


def _hold_out(data: Data, settings: Settings) -> None:
    summary, whole, remarks = data.summary, data.train, data.summary["remarks"]
    if validation.is_sample(summary, settings):  # its first rows may all be of one group
        settings = replace(settings, folds=None, group_column=None)
    keys = data.keys.get("train")
    rows = validation.rows_to_hold_out(whole, keys, data.labels, settings)
    summary["held_out"] = len(rows)
    if not len(rows):
        remarks.append("No row can be held out without a copy of its text in training, or the last of its class.")
        return
    others = np.setdiff1d(np.arange(len(whole)), rows, assume_unique=True)
    data.validation, data.train = (whole.select(part, keep_in_memory=True) for part in (rows, others))
    if keys is not None:
        data.keys = {"train": keys[others], "validation": keys[rows]}
    fold = f": fold {settings.fold} of {settings.folds}" if settings.folds else ""
    log.info(f"Holding out {len(rows):,} rows for validation{fold}.")
    if settings.group_column or settings.folds:
        validation.note_leaks(data.keys, summary, settings)
    if settings.folds:
        remarks += validation.doubts_on_fold(data.train, data.validation, bool(data.labels), settings.folds)


def _compare_with_first_start(summary: dict[str, Any], first: dict[str, Any]) -> list[str]:
    """For a run that an earlier release began. Its split is a choice of row numbers."""
    then, now = first.get("train", summary["train"]), summary["train"]
    if "unsampled" in now:  # a sample cannot tell
        return []
    if then["rows"] != now["rows"]:
        raise UserError(
            f"An earlier release began this run on {then['rows']:,} rows, and misread them: there are {now['rows']:,}. "
            "Finish it with that release, or begin again under a new run name."
        )
    is_same = then["tokens"] == now["tokens"]
    return [] if is_same else ["An earlier release began this run on other tokens. It goes on with the corrected ones."]


def while_there_is_time(rows: Iterable[T]) -> Iterator[T]:
    deadline = time.monotonic() + SAMPLE_SECONDS
    for row in rows:
        yield row
        if time.monotonic() > deadline:
            return


def _write(examples: Iterable[Example], encoder: Encoder, path: Path, counts: Counts, remarks: Remarks) -> None:
    schema = arrow_schema(encoder.task.encoded_types)
    with pa.ipc.new_stream(str(path), schema) as writer, path.with_suffix(".keys").open("wb") as keys:
        for batch in _batches(examples):
            kept = []
            for example, (row, is_truncated) in zip(batch, encoder.encode(batch), strict=True):
                remarks.add(example.place, example.remarks)
                if not (row["input_ids"] and encoder.task.targets([row])):
                    counts.dropped_no_target += 1
                    counts.first_dropped = counts.first_dropped or example.place
                    continue
                for part in encoder.task.parts(row, encoder.max_length):
                    kept.append(part)
                    keys.write(split.keys_of(example))
                    counts.rows += 1
                    counts.tokens += sum(lengths(part))
                    counts.longest = max(counts.longest, *lengths(part))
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
