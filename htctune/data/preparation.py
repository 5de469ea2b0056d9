"""Streams a run's data through the tokenizer into Arrow files, so that memory does not grow with it."""

import itertools
import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from datasets import Dataset

from htctune.data.examples import Example
from htctune.data.formats.writers import arrow_schema
from htctune.data.reader import Reader
from htctune.data.remarks import Counts, describe_columns
from htctune.data.rows import lengths
from htctune.data.splits import hold_out, validation
from htctune.data.splits.trained_texts import TrainedTexts
from htctune.data.task_format import TaskFormat
from htctune.data.tokenization import Tokenization
from htctune.errors import UserError
from htctune.log import log
from htctune.settings import Settings
from htctune.settings.mistakes import needs_evaluations
from htctune.storage.migrations import Rules

T = TypeVar("T")
BATCH_ROWS, BATCH_CHARACTERS = 1000, 500_000
SAMPLE_SECONDS = 30  # a sample is taken on the access point, which allows only short work
UNKNOWN_BASE = (
    "The model has been fine-tuned before, and the kit has no checksums of those texts. "
    "If validation or test rows were among them, the scores are too high."
)


@dataclass
class Data:
    train: Dataset
    validation: Dataset | None
    labels: list[str]
    summary: dict[str, Any]  # for the run's record
    chat_template: Any  # which the rows were tokenized with
    keys: dict[str, np.ndarray]  # of the rows in "train" and in "validation"
    trained: TrainedTexts  # once this run has trained too

    def log_summary(self, settings: Settings) -> None:
        summary = self.summary
        for role in filter(summary.get, ("train", "validation")):
            log.info(f"{role.capitalize()} data: {Counts(**summary[role]).describe(summary['max_length'])}.")
        if "columns" in summary:
            log.info(describe_columns(summary))
        if summary.get("held_out"):
            fold = f": fold {settings.fold} of {settings.folds}" if settings.folds else ""
            log.info(f"Holding out {summary['held_out']:,} rows for validation{fold}.")
        for remark in summary["remarks"]:
            log.warning(remark)


def prepare(reader: Reader, tokenization: Tokenization, folder: Path) -> None:
    """Fills the folder for `open_prepared`. If the reader takes a sample, only that many rows are tokenized."""
    sample, summary, warnings = reader.sample, dict[str, Any](), []
    for role in reader.roles:
        counts = Counts()
        stream = reader.examples(role, counts)
        _write(itertools.islice(stream, sample), reader, tokenization, folder / f"{role}.arrow", counts)
        unsampled = 0
        for example in while_there_is_time(stream):
            reader.remarks.add(example.place, example.remarks)
            unsampled += 1
        if next(stream, None):
            summary["is_partly_read"], reader.sees_all_labels = True, False
        _require_rows(role, counts, tokenization.max_length)
        warnings += reader.texts[role].require_readable(f"the {role} data", reader.task, tokenization)
        summary[role] = asdict(counts) | ({"unsampled": unsampled} if sample else {})
    summary |= reader.summary() | {"max_length": tokenization.max_length, "end_token": tokenization.end_token}
    summary["remarks"] += warnings
    if reader.settings.system_prompt and not tokenization.end_token:
        raise UserError("--system_prompt would do nothing: plain text has no turns. Leave it out.")
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "chat_template").write_text(json.dumps(tokenization.tokenizer.chat_template))


def open_prepared(folder: Path, task: TaskFormat, config: Any, rules: Rules, base: TrainedTexts) -> Data:
    """Maps the prepared files into memory, and holds out validation rows if there are none.

    `base` has the texts that the model has trained on before this run.
    """
    settings, summary = task.settings, json.loads((folder / "summary.json").read_text())
    remarks = summary.setdefault("remarks", [])
    settings.fill_in(summary.get("inferred", {}))
    splits = {path.stem: Dataset.from_file(str(path)) for path in sorted(folder.glob("*.arrow"))}
    keys = {path.stem: hold_out.read_keys(path.read_bytes()) for path in folder.glob("*.keys")}
    template = json.loads((folder / "chat_template").read_text())

    data = Data(splits["train"], splits.get("validation"), summary["labels"], summary, template, keys, base)
    if data.validation is None and (settings.folds or (settings.validation_share and len(data.train) > 1)):
        _hold_out(data, settings, rules, base)
    if "validation" in data.keys:
        if rules.validates_on_unseen_rows:
            _leave_trained_rows_out(data, base)
        if "validation" in splits or settings.group_column or settings.folds:
            validation.note_leaks(data.keys, summary, settings)
    if not base.is_complete:
        remarks.append(UNKNOWN_BASE)
    data.trained = base.plus(data.keys["train"][:, hold_out.QUESTION]) if keys else replace(base, is_complete=False)
    remarks += _compare_with_last_start(summary, rules.earlier_data)
    if not summary["train"].get("unsampled"):
        remarks += task.check_rows(splits["train"], config)
    if "validation" in splits and "label" in data.train.features and not summary["validation"].get("unsampled"):
        task.check_labels(splits["validation"]["label"])
    if data.validation is None and needs_evaluations(settings, settings.trainer):
        raise UserError(
            "Early stopping and the best model need validation data. Give validation_file or validation_share."
        )
    return data


def _hold_out(data: Data, settings: Settings, rules: Rules, base: TrainedTexts) -> None:
    summary, whole, remarks = data.summary, data.train, data.summary["remarks"]
    if validation.is_sample(summary, settings):  # its first rows may all be of one group
        settings = replace(settings, folds=None, group_column=None)
    keys = data.keys.get("train")
    rows = validation.rows_to_hold_out(whole, keys, data.labels, settings, rules, base)
    summary["held_out"] = len(rows)
    if not len(rows):
        remarks.append(
            "There are no validation rows, since each row is the last of its class or shares its text with many."
        )
        return
    others = np.setdiff1d(np.arange(len(whole)), rows, assume_unique=True)
    data.validation, data.train = (whole.select(part, keep_in_memory=True) for part in (rows, others))
    if keys is not None:
        data.keys = {"train": keys[others], "validation": keys[rows]}
    if settings.folds:
        remarks += validation.warnings_on_fold(data.train, data.validation, bool(data.labels), settings.folds)


def _leave_trained_rows_out(data: Data, base: TrainedTexts) -> None:
    is_trained = validation.trained_on(data.keys, base)
    if is_trained.all():
        raise UserError(
            "Every validation row has a text that the model trains on, or has trained on in an earlier run. "
            "Give other validation data, or give none, and the kit holds out rows that the model has not seen."
        )
    if data.validation is not None and (count := int(is_trained.sum())):
        data.validation = data.validation.select(np.flatnonzero(~is_trained), keep_in_memory=True)
        data.keys["validation"] = data.keys["validation"][~is_trained]
        data.summary["left_out"] = count
        data.summary["remarks"].append(f"{count:,} validation row(s) are left out, since their text is trained on.")


def _compare_with_last_start(summary: dict[str, Any], last: dict[str, Any]) -> list[str]:
    """Refuses other rows than the run began on. The files are pinned, but the code that reads them may have changed."""
    then, now = last.get("train", summary["train"]), summary["train"]
    if "unsampled" in now:  # a sample cannot tell
        return []
    advice = "The code that reads the data has changed. Finish the run with the earlier code, or give a new run name."
    if then["rows"] != now["rows"]:
        raise UserError(f"This run began on {then['rows']:,} rows, and now there are {now['rows']:,}. {advice}")
    if last.get("held_out", summary.get("held_out")) != summary.get("held_out"):
        raise UserError(f"This run began with {last['held_out']:,} validation rows, and would now get others. {advice}")
    return [] if then["tokens"] == now["tokens"] else ["This run began on other tokens. It goes on with today's."]


def while_there_is_time(rows: Iterable[T]) -> Iterator[T]:
    deadline = time.monotonic() + SAMPLE_SECONDS
    for row in rows:
        yield row
        if time.monotonic() > deadline:
            return


def _write(examples: Iterable[Example], reader: Reader, tokenization: Tokenization, path: Path, counts: Counts) -> None:
    task, schema = reader.task, arrow_schema(reader.task.row_types())
    with pa.ipc.new_stream(str(path), schema) as writer, path.with_suffix(".keys").open("wb") as keys:
        for batch in _batches(examples):
            kept = []
            for example, row in zip(batch, task.encode(batch, tokenization), strict=True):
                reader.remarks.add(example.place, example.remarks)
                if not (row["input_ids"] and task.count_targets([row])):
                    counts.dropped_no_target += 1
                    counts.first_dropped = counts.first_dropped or example.place
                    continue
                for part in task.split(row, tokenization.max_length):
                    kept.append(part)
                    keys.write(hold_out.keys_of(example))
                    counts.rows += 1
                    counts.tokens += sum(lengths(part))
                    counts.longest = max(counts.longest, *lengths(part))
                counts.truncated += row.get("is_truncated", False)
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
