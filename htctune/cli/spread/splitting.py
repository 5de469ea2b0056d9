"""Cuts a corpus into shards of about equal work."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from htctune.cli.spread.shard_plan import ShardPlan

T = TypeVar("T")


def rows_of_shards(sizes: Iterable[int | None], total: int, jobs: int) -> list[int]:
    """Returns the number of rows in each shard, from each row's size. A row without work has none.

    Each shard has about the same size, and at least one row with work. So there may be fewer shards than jobs.
    """
    rows, so_far, last_border = [0], 0, 0
    for size in sizes:
        border = so_far * jobs // total
        if size is not None and border > last_border:
            rows.append(0)
            last_border = border
        rows[-1] += 1
        so_far += size or 0
    return rows


def shards_of(rows: Iterable[T], plan: ShardPlan, paths: dict[str, Path]) -> Iterator[tuple[Path, Iterator[T]]]:
    """Yields the path and the rows of each shard that `paths` names, by its run."""
    rows = iter(rows)
    for run, count in plan.rows.items():
        if run in paths:
            yield paths[run], itertools.islice(rows, count)
        else:
            sum(1 for _ in itertools.islice(rows, count))
