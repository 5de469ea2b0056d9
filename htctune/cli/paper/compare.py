"""`htctune compare A B`: whether one model beats another on the same rows."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from htctune.cli.paper.label_checks import SeenLabels
from htctune.cli.paper.predictions import Predictions, find_predictions, own_cells, required_cell, warn
from htctune.cli.paper.spellings import Spellings, as_id
from htctune.cli.paper.tables import Result, decimals_of
from htctune.data.formats.writers import as_cell
from htctune.errors import UserError
from htctune.storage.archive import fingerprint
from htctune.storage.store import BASELINE_PREDICTIONS, run_folder, study_folder
from htctune.tasks.metrics.bootstrap import Metrics, group_key
from htctune.tasks.metrics.paired import differences

BASELINE = "baseline"  # as B, unless something has that name


@dataclass
class Scored:
    place: str
    cells: dict[str, str]  # that may tell the row from others
    label: Any
    prediction: Any
    group: int | None
    is_trained_on: bool


def compare(a: str, b: str, id_column: str | None, **flags: Any) -> Result:
    side_a = find_predictions(a, of_a_corpus=False, **flags)
    is_own_baseline = b == BASELINE and not (run_folder(b).exists() or Path(b).exists() or study_folder(b).exists())
    side_b = _baselines_of(side_a) if is_own_baseline else find_predictions(b, of_a_corpus=False, **flags)
    runs, spellings = [*side_a, *side_b], Spellings()
    if len({run.task.name for run in runs}) > 1:
        kinds = " and ".join(dict.fromkeys(run.task.name for run in runs))
        raise UserError(f"The predictions look like those of {kinds}. If they are of one task, name it with --task.")
    spellings.of([name for run in runs for name in run.classes])  # macro F1 may count those that no row has
    tables = _aligned(runs, [_read(run, spellings, id_column) for run in runs])
    rows = [each for each in zip(*tables, strict=True) if not any(row.is_trained_on for row in each)]
    if left_out := len(tables[0]) - len(rows):
        warn(f"{left_out:,} row(s) are left out, since one of the models has trained on them.")
    if len(rows) < 2:
        raise UserError("There are too few labelled rows to compare on.")

    task = runs[0].task
    counted = [task.metrics(list(spellings.values()), task.settings) for _ in runs]
    for number, each in enumerate(rows):
        group = next((row.group for row in each if row.group is not None), number)
        for metrics, row in zip(counted, each, strict=True):
            metrics.count(row.label, {"prediction": row.prediction}, group)
    lines = differences(counted[: len(side_a)], counted[len(side_a) :])
    groups = len(set(counted[0].row_groups))
    legend = (
        f"a is {a}, and b is {b}. The difference is a minus b. Its 95% interval, from low to high, comes from a paired "
        f"bootstrap of {groups:,} {'groups of rows' if groups < len(rows) else 'rows'}. "
    )
    if len(runs) > 2:
        legend += (
            f"a is the mean of {len(side_a)} run(s), and b of {len(side_b)}. The interval includes their variation."
        )
    else:
        legend += "It does not allow for training with other seeds."
    return Result(lines, legend, _sentence(a, b, lines[0], counted[0]))


def _baselines_of(runs: list[Predictions]) -> list[Predictions]:
    """Each fold has a baseline of its own, and the seeds share it."""
    found = {}
    for run in runs:
        if not (path := run.files[0].with_name(BASELINE_PREDICTIONS)).exists():
            raise UserError(f"{run.name} has no baseline. A run gets one when it is tested with --test_file.")
        found[fingerprint([path])] = replace(run, name=str(path), files=[path])
    return list(found.values())


def _read(run: Predictions, spellings: Spellings, id_column: str | None) -> list[Scored]:
    rows, seen = [], SeenLabels(run)
    for row in run:
        if (label := run.label_of(row)) is None:
            continue
        own = {"id": required_cell(row, id_column)} if id_column else own_cells(row)
        cells = {name: as_id(as_cell(cell), row.place) for name, cell in own.items()}
        example = run.example_of(row)
        group = group_key(example) if example.text or example.group else None
        prediction = spellings.of(run.prediction_of(row))
        if prediction is None:
            raise UserError(f"{row.place}: the prediction is no number.")
        rows.append(Scored(row.place, cells, spellings.of(label), prediction, group, run.is_trained_on(row)))
        seen.see_label(rows[-1].label, row.place)
        seen.see_prediction(prediction, row.place)
    seen.refuse_doubtful()
    if not run.is_of_a_model:
        seen.refuse_other_spellings()
        seen.warn_of_strays()
    return rows


def _aligned(runs: list[Predictions], tables: list[list[Scored]]) -> list[list[Scored]]:
    """Puts all tables in one order, and refuses them unless they have the same rows with the same labels."""
    for run, table in zip(runs, tables, strict=True):
        if not table or len(table) != len(tables[0]):
            raise UserError(
                f"{runs[0].name} has {len(tables[0]):,} rows with a label and a prediction, and {run.name} has "
                f"{len(table):,}. Test both on the same file."
            )
    shared = [name for name in tables[0][0].cells if all(name in table[0].cells for table in tables)]

    def key(row: Scored) -> tuple:
        return (str(row.label), *(row.cells.get(name, "") for name in shared))

    keys = [list(map(key, table)) for table in tables]
    if all(each == keys[0] for each in keys):
        return tables
    for table, own in zip(tables, keys, strict=True):
        if strangers := Counter(own) - Counter(keys[0]):
            raise UserError(
                f"{table[own.index(next(iter(strangers)))].place}: this row is not in {runs[0].name}, or has another "
                f"label there. Rows are matched by {', '.join(map(repr, shared))}. To match by one, give --id_column."
            )
    if len(set(keys[0])) < len(keys[0]):
        raise UserError("The rows are in different orders, and no column tells them all apart. Give --id_column.")
    return [sorted(table, key=key) for table in tables]


def _sentence(a: str, b: str, line: dict[str, Any], metrics: Metrics) -> str:
    name, decimals = line["metric"], decimals_of(line)
    shown = {key: f"{value:.{decimals}f}" for key, value in line.items() if key != "metric"}
    is_clear = not (line["low"] <= 0 <= line["high"] or math.isnan(line["low"]))
    is_better = (line["difference"] > 0) == metrics.higher_is_better[name]
    verdict = f"did {'better' if is_better else 'worse'} than" if is_clear else "did not clearly differ from"
    return (
        f"On {metrics.rows:,} rows, {a} {verdict} {b} in {name}: {shown['a']} against {shown['b']}, a difference of "
        f"{shown['difference']} (95% interval: {shown['low']} to {shown['high']})."
    )
