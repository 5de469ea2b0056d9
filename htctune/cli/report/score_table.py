"""The ranking as people read it: rows named by their settings, the scores that matter, and a legend."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from htctune.cli.report.markup import decimals_for, one_line
from htctune.cli.report.repeats import BASELINE_ROW, ENDS, EVAL_ROWS, FINISHED, SCORES, SPREAD, TEST_ROWS, VARIED, Line
from htctune.log import score
from htctune.storage.record import Record, is_number
from htctune.storage.store import MODEL
from htctune.tasks import main_metrics

COUNTS = {"runs": "runs", EVAL_ROWS: "validation rows", TEST_ROWS: "test rows"}
MAX_SETTINGS_IN_A_NAME, MAX_DECIMALS = 6, 6


class ScoreTable:
    def __init__(self, rows: list[Line], records: list[Record], ranked_by: Collection[str]) -> None:
        """`ranked_by` are the columns that the user or a study has asked to rank by."""
        self.rows, self.records = rows, records
        self.models = [row for row in rows if row["state"] != BASELINE_ROW]
        settings = {name for record in records for name in record.settings | record.defaults}
        # A default that only follows from the data, such as the warm-up, would lengthen each name and say nothing.
        given = {name for record in records for name, value in record.settings.items() if value is not None}
        self.settings = [name for name in rows[0] if name in (given | VARIED.keys()) - {"run"}]
        if len(self.settings) > MAX_SETTINGS_IN_A_NAME:  # such runs have little in common, and keep their own names
            self.settings = []
        self.counts = [name for name in COUNTS if len({row.get(name) for row in self.models} - {None}) > 1]
        parts = {name + ending for name in rows[0] for ending in (*ENDS, SPREAD)}
        filled = [name for name in rows[0] if any(row[name] is not None for row in rows)]
        scores = [name for name in filled if name.startswith(SCORES) and name not in settings | parts]
        self.scores = self._worth_showing(scores, ranked_by)

    def texts(self, for_paper: bool, plain_headings: bool = True) -> list[list[str]]:
        """Gives the headings and each row's cells. A paper has no use for the names of runs."""
        columns = {"model" if for_paper else "run": [self._title_of(row, for_paper) for row in self.rows]}
        columns |= {name: [f"{row[name]:,}" if row[name] else "" for row in self.rows] for name in self.counts}
        columns |= {name: [self.cell(row, name) for row in self.rows] for name in self.scores}
        columns = {heading(name) if plain_headings else name: cells for name, cells in columns.items() if any(cells)}
        return [list(columns), *map(list, zip(*columns.values(), strict=True))]

    def name_of(self, row: Line) -> str:
        names = list(map(self._settings_of, self.models))
        if row["state"] == BASELINE_ROW or len({*names}) < len(names):
            return _runs_of(row)
        model = Path(self.records[0].settings.get("model_name_or_path") or MODEL).name
        return self._settings_of(row) or (_runs_of(row) if model == MODEL else model)

    def cell(self, row: Line, name: str) -> str:
        """Gives the score, and below it its interval or else its standard deviation."""
        if not is_number(value := row[name]):
            return "" if value is None else one_line(str(value))
        widths = [ends[1] - ends[0] for each in self.rows if (ends := _ends_of(each, name))]
        decimals = decimals_for(median(widths)) if widths else 3

        def shown(number: float) -> str:
            return f"{number:.{decimals}f}" if widths and decimals <= MAX_DECIMALS else score(number, 3)

        if ends := _ends_of(row, name):
            return f"{shown(value)}\n({shown(ends[0])} to {shown(ends[1])})"
        return shown(value) + (f"\n(SD {shown(row[name + SPREAD])})" if is_number(row.get(name + SPREAD)) else "")

    def legend(self) -> str:
        return " ".join(self._sentences())

    def _title_of(self, row: Line, for_paper: bool) -> str:
        name = self.name_of(row) if for_paper else ":\n".join(filter(None, [_runs_of(row), self._settings_of(row)]))
        return f"{name}\n({state})" if (state := _state_of(row)) else name

    def _sentences(self) -> Iterator[str]:
        cells = "".join(self.cell(row, name) for row in self.rows for name in self.scores)
        alike = {name: max(row.get(name) or 0 for row in self.models) for name in COUNTS if name not in self.counts}
        if " to " in cells:
            yield "Brackets hold 95% intervals."
        if alike.get("runs", 2) > 1:
            count = f"{alike['runs']} " if "runs" in alike else ""
            yield f"A score is the mean of {count}runs with other seeds or folds, and its interval allows for that."
        if "(SD" in cells:
            yield "SD is the runs' standard deviation."
        if sizes := [f"{alike[name]:,} {COUNTS[name]}" for name in (EVAL_ROWS, TEST_ROWS) if alike.get(name)]:
            yield f"The scores are of {' and '.join(sizes)}."
        if {EVAL_ROWS, TEST_ROWS} & {*self.counts}:
            yield "The columns of counts (n) say how many rows were scored."
        if any(name.startswith("eval_") for name in self.scores):
            yield "Validation scores are optimistic if they were used to choose the model."
        if any(_state_of(row).startswith("stopped at") for row in self.models):
            yield "A setting that was stopped at a rung has trained for only a part of its steps."
        if len(self.models) < len(self.rows):
            yield "The baseline is a linear model on TF-IDF, with the same training and test rows."

    def _settings_of(self, row: Line) -> str:
        values = {name: "default" if row[name] is None else row[name] for name in self.settings}
        texts = (one_line(f"{name} {_as_typed(value)}") for name, value in values.items())
        return "" if row["state"] == BASELINE_ROW else ",\n".join(texts)

    def _worth_showing(self, scores: list[str], ranked_by: Collection[str]) -> list[str]:
        """Beside a test, validation only shows what was chosen by. The loss stands in where there is nothing else."""
        if any("task" not in record.settings for record in self.records):  # an own script has its own scores
            return scores
        others = [name for name in scores if name.startswith("eval_") and name != "eval_loss"]
        tests = [name for name in scores if name.startswith("test_")]
        main = main_metrics(record.settings["task"] for record in self.records)
        leading = {name for name in others if name in [*main, *ranked_by]}
        shown = {*tests, *ranked_by, *((leading or others[:1]) if tests else others)}
        if any(row.get("eval_loss") is not None and all(row[name] is None for name in others) for row in self.rows):
            shown.add("eval_loss")
        return sorted((name for name in scores if name in shown), key=lambda name: name in tests)


def heading(name: str) -> str:
    """Turns eval_macro_f1 into "validation macro F1"."""
    if name in (EVAL_ROWS, TEST_ROWS):
        return f"{COUNTS[name].split()[0]}\nn"
    if not name.startswith(SCORES):
        return name
    role, _, metric = name.partition("_")
    metric = re.sub(r"\b(f1|mse|mae)\b", lambda word: word[0].upper(), metric.replace("_", " "))
    return f"{'test' if role == 'test' else 'validation'}\n{one_line(metric)}"


def _runs_of(row: Line) -> str:
    """Gives the run's name, or what a sweep's names for the seeds and folds of a setting share."""
    return re.sub(r"-(seed|fold)\d+", "", row["run"]) if row.get("runs", 1) != 1 else row["run"]


def _ends_of(row: Line, name: str) -> list[float]:
    ends: list[Any] = [row.get(name + ending) for ending in ENDS]
    return ends if all(map(is_number, ends)) else []


def _state_of(row: Line) -> str:
    """Says what is to be said beyond that the row has finished."""
    state, outcome = row["state"], row.get("outcome")
    if state in (BASELINE_ROW, "finished") or (outcome and state in ("paused", outcome)):
        return "" if outcome == "outranked" else outcome or ""
    progress = state if "finished" in state or state in FINISHED else f"{state} at step {row['step']}"
    return f"{outcome}, {progress}" if outcome else progress


def _as_typed(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)
