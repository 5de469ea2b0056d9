"""A short account of how runs were made, as a paper's section on methods needs it."""

from collections.abc import Iterable, Iterator
from typing import Any

from htctune.cli.report.repeats import VARIED
from htctune.data.sources import PINS
from htctune.storage.record import Record, gpu_hours

MAX_LISTED = 6


def describe_methods(records: list[Record]) -> dict[str, list[str]]:
    """Returns the statements on how the runs were made, by heading and without duplicates."""
    starts = [start for record in records for start in record.starts]
    statements = {
        "Model": map(_model, records),
        "Training data": map(_training_data, records),
        "Validation data": map(_validation_data, records),
        "Test data": (f"{each.test['data']}, {each.test['scored']:,} rows" for each in records if "data" in each.test),
        "Shared settings": [", ".join(_shared_settings(records))],
        "Software": (", ".join(map(_version, start.versions.items())) for start in starts),
        "Commit": (record.commit for record in records),
        "Hardware": (start.device for start in starts),
        "Cost": [_cost(records)],
        "Warnings": (remark for record in records for remark in _summary(record).get("remarks", [])),
    }
    return {heading: lines for heading, texts in statements.items() if (lines := _each_once(texts))}


def _model(record: Record) -> str | None:
    name, pin = record.settings.get("model_name_or_path"), record.identity.get("model")
    return _named(name, pin) if name and pin else None


def _summary(record: Record) -> dict[str, Any]:
    """Returns the kit's summary of the run's data, or nothing: a user's own script may note whatever it likes."""
    counts = record.data.get("train") if isinstance(record.data, dict) else None
    is_the_kits = isinstance(counts, dict) and {"rows", "truncated"} <= counts.keys() and "max_length" in record.data
    return record.data if is_the_kits else {}


def _training_data(record: Record) -> str | None:
    if not (counts := _summary(record).get("train")):
        return None
    name = record.settings.get("train_file") or record.settings.get("dataset_name")
    text = (
        f"{_named(name, record.identity.get('train data') or record.identity.get('data set'))}: {counts['rows']:,} rows"
    )
    text += f", {len(labels):,} labels" if (labels := record.data.get("labels")) else ""
    return f"{text}; {counts['truncated']:,} rows were cut to {record.data['max_length']} tokens"


def _validation_data(record: Record) -> str | None:
    settings, data = record.settings, _summary(record)
    groups = f", with each {settings['group_column']} on one side" if settings.get("group_column") else ""
    if settings.get("folds"):
        return f"each of {settings['folds']} folds of the training data in turn{groups}"
    if data.get("held_out"):
        return f"{validation_rows(record):,} rows held out of the training data{groups}"
    if isinstance(data.get("validation"), dict):
        name = settings.get("validation_file") or f"the split {settings.get('validation_split') or 'validation'}"
        return f"{name}, {validation_rows(record):,} rows"
    return None


def validation_rows(record: Record) -> int:
    data = _summary(record)
    return (data.get("held_out") or data.get("validation", {}).get("rows", 0)) - data.get("left_out", 0)


def _shared_settings(records: list[Record]) -> Iterator[str]:
    """Yields the settings that all the runs have in common.

    Trainer's arguments that are not named have the library's defaults.
    """
    first, *others = (record.defaults | record.identity for record in records)
    for name, value in sorted(first.items()):
        if name not in (*PINS, *VARIED) and all(other.get(name) == value for other in others):
            yield f"{name} = {value}"


def _cost(records: list[Record]) -> str:
    steps = sum(record.step for record in records)
    starts = [start for record in records for start in record.starts]
    interrupted = sum(start.reason in ("evicted", "killed") for start in starts)
    in_slots = sum(start.seconds for start in starts) / 3600
    hours = f"{sum(map(gpu_hours, records)):,.2f} GPU hours, and {in_slots:,.2f} hours in slots"
    return f"{hours}, for {steps:,} steps in {len(records):,} run(s), with {interrupted:,} interruption(s)"


def _named(name: Any, pin: str | None) -> str:
    return str(pin) if str(pin).startswith(f"{name}@") else f"{name} ({pin})"


def _version(entry: tuple[str, str]) -> str:
    library, version = entry
    return f"{library} ({version})" if " " in version else f"{library} {version}"


def _each_once(texts: Iterable[str | None]) -> list[str]:
    distinct = list(dict.fromkeys(filter(None, texts)))
    more = len(distinct) - MAX_LISTED
    return distinct[:MAX_LISTED] + [f"and {more:,} more"] * (more > 0)
