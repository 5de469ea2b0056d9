"""Deals the rows into folds for cross-validation, with about the same fraction of each class in each."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def deal(keys: np.ndarray, classes: np.ndarray, order: np.ndarray, folds: int) -> np.ndarray:
    """Returns each row's fold, from 0. Rows with one key go together, to the fold that most lacks their classes."""
    _, starts, owners, sizes = np.unique(keys[order], return_index=True, return_inverse=True, return_counts=True)
    members = order[np.argsort(owners, kind="stable")]
    ends = sizes.cumsum()
    totals = np.bincount(classes)
    counts = np.zeros((len(totals), folds))  # of each class in each fold
    rows_in_fold = np.zeros(folds, int)
    fold_of = np.empty(len(keys), int)
    for group in np.lexsort((starts, -sizes)):  # the large ones first, so that the small ones can even them out
        rows = members[ends[group] - sizes[group] : ends[group]]
        own = classes[rows]
        # How full each fold is of these classes. A row of a rare class weighs more, as it is a larger fraction of it.
        fullness = (counts[own] / totals[own, None] ** 2).sum(0)
        fold = np.lexsort((rows_in_fold, fullness))[0]
        np.add.at(counts[:, fold], own, 1)
        rows_in_fold[fold] += len(rows)
        fold_of[rows] = fold
    return fold_of


def rarest_classes(lists: pa.ChunkedArray) -> np.ndarray:
    """Returns a number for the rarest of each row's classes. Rows with no class share a number too."""
    _, classes, sizes = np.unique(pc.list_flatten(lists).to_numpy(), return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(sizes, kind="stable"))
    rarest = np.full(len(lists), len(sizes))
    np.minimum.at(rarest, pc.list_parent_indices(lists).to_numpy(), ranks[classes])
    return rarest
