"""Ranks runs, with the settings in which they differ."""

import csv
import io
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from htctune.cli.report.methods import training_of, validation_rows
from htctune.cli.report.repeats import (
    BASELINE_ROW,
    EVAL_ROWS,
    FINISHED,
    SCORES,
    TEST_ROWS,
    VARIED,
    Line,
    baseline_of,
    baseline_scores,
    groups_of,
    summary_of,
)
from htctune.cli.runs.views import RunView
from htctune.data.formats.writers import as_cell, not_a_formula
from htctune.errors import UserError
from htctune.settings.prediction import FIELDS
from htctune.storage.record import Record, is_number
from htctune.tasks import TASKS, main_metrics
from htctune.tasks.metrics.scoring import BASELINE

NOT_COMPARED = ("run", "checkpoint_minutes", "use_wandb", "start_over", "pause_at_step", "given", "is_chat")


def ranking(runs: list[RunView], sort_by: str | None) -> list[Line]:
    """Returns one row for each run, best first. An unfinished run shows its latest evaluation."""
    records = [(run, with_flags(run, run.record)) for run in runs if run.record]
    if records and all(record.is_prediction and not record.metrics for _, record in records):
        raise UserError("These runs are predictions without scores, so there is nothing to rank. See htctune status.")
    records = [(run, record) for run, record in records if record.metrics or not record.is_prediction]
    if not records:
        raise UserError("No run has started yet. See htctune status.")
    settings = {run.name: _settings_of(record) for run, record in records}
    names = dict.fromkeys(
        name for _, record in records for name in record.settings | record.defaults if name not in NOT_COMPARED
    )
    differing = [name for name in names if len({repr(each.get(name)) for each in settings.values()}) > 1]
    rows = []
    for run, record in records:
        metrics = record.metrics or _latest_evaluation(run, record)
        row: Line = {"run": run.name, "state": run.state, "step": record.step}
        row |= {name: settings[run.name].get(name) for name in differing}
        counts = validation_rows(record), record.test.get("scored")
        for prefix, column, count in zip(SCORES, (EVAL_ROWS, TEST_ROWS), counts, strict=True):
            scores = {name: value for name, value in metrics.items() if name.startswith(prefix)}
            row |= {column: count} | scores if scores and count else scores
        rows.append(row | baseline_scores(record))

    columns = list(dict.fromkeys(name for row in rows for name in row))
    rows = [{name: row.get(name) for name in columns} for row in rows]
    return _best_first(rows, sort_by, [record for _, record in records])


def by_setting(
    rows: list[Line], runs: list[RunView], sort_by: str | None, judged: Collection[str] = ()
) -> tuple[list[Line], dict[str, list[str]]]:
    """Returns the ranking with one row for each setting, and the runs that each row stands for."""
    lines = {row["run"]: row for row in rows}
    records = {run.name: with_flags(run, run.record) for run in runs if run.record and run.name in lines}
    sweeps = {run.name: run.membership for run in runs if run.membership}
    groups = groups_of(records, sweeps, judged)
    memberships = {group[0]: group for group in groups}
    if len(groups) == len(rows):
        return rows, memberships
    summaries = []
    for group in groups:
        swept = max((sweeps[name].repeats for name in group if name in sweeps), default=0)
        summaries.append(summary_of([lines[name] for name in group], [records[name] for name in group], swept))
    summaries = _best_first(summaries, sort_by, list(records.values()))
    # A mean that lacks the hard fold or the seed that diverged would look better than it is.
    summaries.sort(key=lambda row: row["state"] not in (*FINISHED, "paused"))
    alike = [name for name in VARIED if len({row.get(name) for row in summaries}) == 1]
    return [{name: value for name, value in row.items() if name not in alike} for row in summaries], memberships


def _best_first(rows: list[Line], sort_by: str | None, records: list[Record]) -> list[Line]:
    columns = list(rows[0])
    usual = main_metrics(record.settings.get("task") for record in records)
    wanted = [sort_by, f"eval_{sort_by}"] if sort_by else [*usual, "run"]
    key = next((name for name in wanted if name in columns), None)
    if key is None:
        raise UserError(f"There is no column {sort_by} to sort by. There are {', '.join(columns)}.")
    if key.startswith(("test_", BASELINE)) and any(key in record.metrics for record in records):
        raise UserError("A run that is chosen by its test score is no longer tested fairly. Sort by an eval_ column.")
    sign = -1 if key.startswith("eval_") and _higher_is_better(key, records) else 1
    # Ties go to the lower loss, and runs without a value come last.
    rows.sort(key=lambda row: row["eval_loss"] if is_number(row.get("eval_loss")) else float("inf"))
    return sorted(
        rows, key=lambda row: (0, sign * row[key]) if is_number(row[key]) else (1 + (row[key] is None), str(row[key]))
    )


def _latest_evaluation(run: RunView, record: Record) -> dict[str, Any]:
    if record.exported_from:  # its history is that of another run, and of other weights
        return {}
    return record.evaluation or next((event for event in reversed(run.history()) if "eval_loss" in event), {})


def with_flags(run: RunView, record: Record) -> Record:
    """Adds to the record the flags of a script that reads its own, which only its sweep knows."""
    return replace(record, settings=run.membership.flags | record.settings) if run.membership else record


def _settings_of(record: Record) -> dict[str, Any]:
    if record.is_prediction:
        return {name: value for name, value in record.settings.items() if name in FIELDS and value}
    if "task" not in record.settings:
        return record.settings
    derived = {name: value for name, value in record.defaults.items() if record.settings.get(name) is None}
    of_trainer = training_of(record)  # which has Trainer's own defaults
    return VARIED | of_trainer | record.settings | derived


def _higher_is_better(metric: str, records: list[Record]) -> bool:
    """Tells whether a higher value is better: as a run that watched the metric says, or else a task, or else yes."""
    for record in records:
        watched = record.settings.get("metric_for_best_model", "")
        if metric in (watched, f"eval_{watched}") and "greater_is_better" in record.settings:
            return record.settings["greater_is_better"]
    known = {name: is_higher for task in TASKS.values() for name, is_higher in task.directions().items()}
    return next((known[name] for name in known if metric.endswith(name)), True)


def with_baselines(rows: list[Line], records: dict[str, list[Record]]) -> list[Line]:
    """Adds a row for each different baseline, in place of the columns. `records` has those of each row."""
    baselines: dict[str, tuple[str, Line]] = {}
    for row in rows:
        if scores := baseline_of(records[row["run"]]):
            baselines.setdefault(repr(scores), (row["run"], scores))
    columns = [name for name in rows[0] if not name.startswith(BASELINE)]
    for run, scores in baselines.values():
        name = "TF-IDF baseline" + f" for {run}" * (len(baselines) > 1)
        rows = [*rows, scores | {"run": name, "state": BASELINE_ROW}]
    return [{name: row.get(name) for name in columns} for row in rows]


def as_csv(rows: list[Line]) -> str:
    def as_text(value: Any) -> Any:
        return not_a_formula(as_cell(value)) if isinstance(value, str | list) else value

    output = io.StringIO()
    lines = [rows[0], *(map(row.get, rows[0]) for row in rows)]
    csv.writer(output, lineterminator="\n").writerows(map(as_text, line) for line in lines)
    return output.getvalue()
