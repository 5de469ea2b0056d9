"""Cuts a corpus into shards of about equal work."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from htctune.cli.spread.shard_plan import ShardPlan

T = TypeVar("T")


def rows_of_shards(rows: Iterable[T], size_of: Callable[[T], int | None], jobs: int) -> list[int]:
    """Returns the number of rows in each shard, reading `rows` twice. A row without work has no size.

    Each shard has about the same size, and at least one row with work. So there may be fewer shards than jobs.
    """
    total = sum(size_of(row) or 0 for row in rows) or 1
    counts, so_far, last_border = [0], 0, 0
    for size in map(size_of, rows):
        border = min(so_far * jobs // total, jobs - 1)
        if size is not None and border > last_border:
            counts.append(0)
            last_border = border
        counts[-1] += 1
        so_far += size or 0
    return counts


def shards_of(rows: Iterable[T], plan: ShardPlan, paths: dict[str, Path]) -> Iterator[tuple[Path, Iterator[T]]]:
    """Yields the path and the rows of each shard that `paths` names, by its run."""
    rows = iter(rows)
    for run, count in plan.rows.items():
        if run in paths:
            yield paths[run], itertools.islice(rows, count)
        else:
            sum(1 for _ in itertools.islice(rows, count))
