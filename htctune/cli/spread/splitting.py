"""Cuts a corpus into shards of about equal work, and writes each to a file of its own."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from htctune.cli.spread.shard_plan import ShardPlan
from htctune.data.corpus.items import Corpus, Item
from htctune.data.corpus.survey import Survey
from htctune.data.formats.writers import Record, column_types, write_records
from htctune.errors import UserError


def rows_of_shards(corpus: Corpus, survey: Survey, jobs: int) -> list[int]:
    """Returns the number of rows in each shard.

    Each has about as many characters, and at least one text. So there may be fewer shards than jobs.
    """
    if len(survey.questions) > 1:
        names = " and ".join(map(repr, survey.questions[:2]))
        raise UserError(f"The text is in different columns, such as {names}. Name it alike in all files and rows.")
    rows, characters, last_border = [0], 0, 0
    for item in corpus:
        border = characters * jobs // survey.characters
        if item.example and border > last_border:
            rows.append(0)
            last_border = border
        rows[-1] += 1
        characters += item.example.characters() if item.example else 0
    return rows


def write_shards(corpus: Corpus, plan: ShardPlan, paths: dict[str, Path]) -> None:
    """Writes the shards that `paths` names, by their run."""
    import pyarrow as pa

    columns = list(dict.fromkeys([*plan.kept, *plan.used]))
    schema = None
    if plan.identity["output_format"] == "parquet":
        schema = pa.schema(column_types(corpus.files, (item.row.record for item in corpus), columns))
    always = columns if schema else plan.kept  # so that all shards come out with the same columns
    items = iter(corpus)
    for run, rows in plan.rows.items():
        records = _records(itertools.islice(items, rows), columns, always)
        if run not in paths:
            sum(1 for _ in records)
            continue
        write_records(paths[run], records, columns, schema)


def _records(items: Iterator[Item], columns: list[str], always: list[str]) -> Iterator[Record]:
    for item in items:
        cells = item.row.record
        yield {name: cells.get(name) for name in columns if name in cells or name in always}
