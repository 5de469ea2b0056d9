"""Chooses the validation rows in the way that the settings ask for, and says what would flatter their scores."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from htctune.data.splits import folds, hold_out
from htctune.data.splits.trained_texts import TrainedTexts
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.storage.migrations import Rules


def rows_to_hold_out(
    train: Dataset, keys: np.ndarray | None, labels: list[str], settings: Settings, rules: Rules, base: TrainedTexts
) -> np.ndarray:
    """Picks the validation rows. `base` has the texts that the model has trained on before this run."""
    seed = settings.trainer.get("data_seed", 42)  # and not --seed, so that repeated runs share their validation rows
    order = np.random.RandomState(seed).permutation(len(train))
    count = min(max(1, round(len(train) * settings.validation_share)), len(train) - 1)
    if keys is None or not rules.keeps_equal_texts_together:
        return np.sort(order[:count])
    classes = _class_numbers(train, labels)
    if settings.folds:
        return np.flatnonzero(_folds(keys, classes, order, settings.folds, settings.group_column) + 1 == settings.fold)

    if rules.holds_out_in_proportion and settings.group_column:
        order = hold_out.by_checksum(keys[:, hold_out.GROUP], seed)
    elif rules.holds_out_in_proportion:
        is_unseen = ~np.isin(keys[:, hold_out.QUESTION], base.keys)
        order = hold_out.by_checksum(keys[:, hold_out.WHOLE_ROW], seed)
        order = hold_out.in_proportion(order[is_unseen[order]], classes)
    if "classes" in train.column_names:
        classes = hold_out.one_row_for_each_class(train.data["classes"], order)
    if not settings.group_column:
        return hold_out.hold_out(keys, classes, order, count)
    rows = hold_out.hold_out_groups(keys, classes, order, count)
    if not len(rows):
        raise UserError(
            f"No group of {settings.group_column!r} can be held out: each has over half of the rows, or all of a "
            "class. Is --group_column the right column?"
        )
    return rows


def _class_numbers(train: Dataset, labels: list[str]) -> np.ndarray:
    if "classes" in train.column_names:
        return folds.rarest_classes(train.data["classes"])
    return pc.index_in(train.data["label"], pa.array(labels)).to_numpy() if labels else np.zeros(len(train), int)


def trained_on(keys: dict[str, np.ndarray], base: TrainedTexts) -> np.ndarray:
    """Marks the validation rows whose text this run trains on, or its base has.

    Chats may all share a few questions, such as "Write a poem." Then it takes the same answer too.
    """
    train, own = keys["train"], keys["validation"]
    is_trained = np.isin(own[:, hold_out.QUESTION], train[:, hold_out.QUESTION])
    if is_trained.mean() > 1 / 2:
        is_trained = np.isin(own[:, hold_out.WHOLE_ROW], train[:, hold_out.WHOLE_ROW])
    return is_trained | np.isin(own[:, hold_out.QUESTION], base.keys)


def note_leaks(keys: dict[str, np.ndarray], summary: dict[str, Any], settings: Settings) -> None:
    at_least = "At least " if is_sample(summary, settings) else ""
    harm = "that is also trained on, which flatters the scores"
    if shared := hold_out.count_overlap(keys["train"], keys["validation"]):
        summary["overlap"] = shared
        summary["remarks"].append(f"{at_least}{shared:,} validation row(s) have a text {harm}.")
    if settings.group_column and (shared := hold_out.count_overlap(keys["train"], keys["validation"], hold_out.GROUP)):
        summary["remarks"].append(f"{at_least}{shared:,} validation row(s) are of a group {harm}.")


def is_sample(summary: dict[str, Any], settings: Settings) -> bool:
    """Tells whether the training data may have more rows than were prepared."""
    return "unsampled" in summary["train"] and bool(summary["train"]["unsampled"] or settings.dataset_name)


def warnings_on_fold(train: Dataset, held_out: Dataset, has_classes: bool, count: int) -> Iterator[str]:
    """Warns of a fold of uneven size, or one that holds all of a class.

    Each row has to be in some fold, however large its group or rare its class.
    """
    even = (len(train) + len(held_out)) / count
    if abs(len(held_out) - even) > even / 2 + 1:
        yield (
            f"This fold has {len(held_out):,} rows, and even ones would have {even:,.0f}, because equal texts and "
            "groups stay together. A mean over the folds weighs them all alike."
        )
    if has_classes and (untrained := sorted(_classes_in(held_out) - _classes_in(train))):
        yield f"This fold holds every row of {', '.join(map(repr, untrained[:10]))}, so none is trained on."


def _classes_in(rows: Dataset) -> set[str]:
    name = "classes" if "classes" in rows.column_names else "label"
    found: set[str] = set()
    for batch in rows.select_columns(name).with_format("arrow").iter(10_000):
        found.update(pc.unique(pc.list_flatten(batch[name]) if name == "classes" else batch[name]).to_pylist())
    return found


def _folds(keys: np.ndarray, classes: np.ndarray, order: np.ndarray, count: int, group: str | None) -> np.ndarray:
    fold_of = folds.deal(keys[:, hold_out.GROUP if group else hold_out.QUESTION], classes, order, count)
    if not group and np.bincount(fold_of, minlength=count).min() < len(keys) / count / 2:
        fold_of = folds.deal(keys[:, hold_out.WHOLE_ROW], classes, order, count)  # a few questions have many answers
    if (filled := len(np.unique(fold_of))) < count:
        kinds = f"groups in {group!r}" if group else "different rows"
        raise UserError(f"There are only {filled} {kinds}, which is too few for {count} folds.")
    return fold_of
