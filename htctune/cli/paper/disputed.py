"""Finds the labels that are most likely wrong: those that models which never trained on them confidently dispute."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterator
from statistics import mean
from typing import Any

from htctune.cli.paper.predictions import KINDS, PREDICTION, of_run, own_cells, side_by_side, warn
from htctune.cli.paper.spellings import Spellings
from htctune.cli.report.repeats import repeat_of
from htctune.data.labels.collecting import plain
from htctune.data.rows import Row
from htctune.errors import Failure, UserError
from htctune.storage.record import Record
from htctune.storage.store import VALIDATION_PREDICTIONS, run_folder
from htctune.tasks import TASKS
from htctune.tasks.metrics.numbers import Numbers

MOST_ROWS = 1000


def disputed_labels(records: list[Record]) -> list[dict[str, Any]]:
    """Lists the user's rows with the prediction for each, the most confident first. The runs are of one setting."""
    folds = defaultdict(list)
    for record in records:
        task = TASKS.get(record.settings["task"])
        if task in KINDS and (run_folder(record.run) / VALIDATION_PREDICTIONS).exists():
            folds[repeat_of(record)[1]].append(record.run)
    try:
        rows = (row for runs in folds.values() for row in _of_fold(runs))
        return [row for _, row in heapq.nlargest(MOST_ROWS, rows, key=lambda each: each[0])]
    except (Failure, ValueError) as error:  # a file has been edited
        warn(f"There is no list of disputed labels. {error}")
        return []


def _of_fold(runs: list[str]) -> Iterator[tuple[float, dict[str, Any]]]:
    """Yields each disputed row after its error or score. The runs differ in their seed, and most have to agree."""
    tables, spellings = [of_run(run, VALIDATION_PREDICTIONS) for run in runs], Spellings()
    first = tables[0]
    for rows in zip(*tables, strict=True):
        cells, label = own_cells(rows[0]), spellings.of(first.label_of(rows[0]))
        if any(own_cells(row) != cells for row in rows):
            raise UserError(f"{rows[0].place}: the other seeds have another row here.")
        predictions = [spellings.of(first.prediction_of(row)) for row in rows]
        if first.task.metrics is Numbers:
            error = abs(mean(predictions) - label)
            yield error, side_by_side(cells, {PREDICTION: mean(predictions), "error": error})
            continue
        commonest = max(predictions, key=predictions.count)
        agreeing = [row for row, prediction in zip(rows, predictions, strict=True) if prediction == commonest]
        if commonest != label and len(agreeing) > len(rows) / 2:
            confidence = sum(_confidence(row, label) for row in agreeing) / len(rows)
            yield confidence, side_by_side(cells, {PREDICTION: commonest, "score": confidence})


def _confidence(row: Row, label: Any) -> float:
    """With several labels, that is the probability of the likeliest one that the row lacks."""
    if not isinstance(label, list):
        return float(row.record["score"])
    scores = zip(json.loads(row.record[PREDICTION]), json.loads(row.record["score"]), strict=True)
    return max((score for name, score in scores if plain(name) not in map(plain, label)), default=0.0)
