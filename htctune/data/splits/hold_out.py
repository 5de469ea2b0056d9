"""Chooses the rows to hold out, so that the score on them is honest."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from htctune.data.examples import Example

QUESTION, WHOLE_ROW, GROUP = 0, 1, 2  # the columns of the keys
WHOLE_NUMBER = re.compile(r"^0*(\d+)(\.0*)?$")  # spreadsheets turn the id 007 into 7, and pandas into 7.0


def keys_of(example: Example) -> bytes:
    """Returns three checksums, which are the same for texts that differ only in case and spacing."""
    question = _plain(example.prompt())
    whole_row = question + b"\0" + _plain(example.turns())
    group = _plain(WHOLE_NUMBER.sub(r"\1", example.group))
    return b"".join(map(xxhash.xxh64_digest, [question, whole_row, group]))


def read_keys(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint64).reshape(-1, 3)


def count_overlap(train: np.ndarray, validation: np.ndarray, key: int = QUESTION) -> int:
    return int(np.isin(validation[:, key], train[:, key]).sum())


def by_checksum(keys: np.ndarray, seed: int) -> np.ndarray:
    """Shuffles the rows by their content, so that adding rows or sorting them changes little."""
    salt = np.uint64(xxhash.xxh64_intdigest(str(seed).encode()))
    return np.argsort((keys ^ salt) * (salt | np.uint64(1)), kind="stable")


def in_proportion(order: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Spreads each class's rows evenly over the order, so that its first rows hold every class in proportion."""
    own = classes[order]
    by_class = np.argsort(own, kind="stable")
    turns = np.empty(len(order))
    turns[by_class] = np.arange(len(order)) - own[by_class].searchsorted(own[by_class])
    return order[np.argsort((turns + 0.5) / np.bincount(classes)[own], kind="stable")]


def hold_out(keys: np.ndarray, classes: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """Picks about `count` validation rows, in that order.

    Equal texts go together, and each class keeps a row for training.
    """
    rows = _whole_groups(keys[:, QUESTION], classes, order, count)
    if len(rows) < count / 2:  # a few questions with many answers each, such as "Write a poem."
        rows = _whole_groups(keys[:, WHOLE_ROW], classes, order, count)
    if not len(rows):  # every text has more copies than were asked for
        sizes = np.unique(keys[:, WHOLE_ROW], return_counts=True)[1]
        rows = _whole_groups(keys[:, WHOLE_ROW], classes, order, int(sizes[sizes > count].min(initial=len(keys))))
    return rows


def hold_out_groups(keys: np.ndarray, classes: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """Picks whole groups for validation.

    They can be large, so the last may overshoot. If it had to fit, only small ones would ever be held out.
    """
    return _whole_groups(keys[:, GROUP], classes, order, count, may_overshoot=True)


def one_row_for_each_class(lists: pa.ChunkedArray, order: np.ndarray) -> np.ndarray:
    """Numbers rows with several classes for `hold_out`.

    The last row of each class gets a number of its own, and so is kept for training.
    """
    order = np.concatenate([order, np.setdiff1d(np.arange(len(lists)), order)])  # those that it lacks stay anyway
    turns = np.argsort(order)[pc.list_parent_indices(lists).to_numpy()]
    table = pa.table({"class": pc.list_flatten(lists), "turn": turns})
    last_turns = table.group_by("class").aggregate([("turn", "max")])["turn_max"].to_numpy()
    kept = np.unique(order[last_turns])
    numbers = np.zeros(len(order), int)
    numbers[kept] = np.arange(1, len(kept) + 1)
    return numbers


def _whole_groups(
    keys: np.ndarray, classes: np.ndarray, order: np.ndarray, count: int, may_overshoot: bool = False
) -> np.ndarray:
    by_key = np.argsort(keys, kind="stable")
    sorted_keys = keys[by_key]
    left = np.bincount(classes)
    is_held_out = np.zeros(len(keys), bool)
    for row in order:
        group = by_key[sorted_keys.searchsorted(keys[row]) : sorted_keys.searchsorted(keys[row], "right")]
        room = max(count, len(keys) // 2) if may_overshoot else count
        if group[0] != row or len(group) > room:  # by its first row alone, so that each text has the same chance
            continue
        own_classes, taken = np.unique(classes[group], return_counts=True)
        if (left[own_classes] > taken).all():
            left[own_classes] -= taken
            is_held_out[group] = True
            count -= len(group)
            if count <= 0:
                break
    return np.flatnonzero(is_held_out)


def _plain(text: str) -> bytes:
    return " ".join(text.casefold().split()).replace(" \0", "\0").replace("\0 ", "\0").encode()
