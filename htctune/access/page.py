"""The report as one HTML page, with its charts drawn in SVG, so that it opens anywhere."""

import bisect
import math
from pathlib import Path
from typing import Any

import jinja2

from htctune.access.report import Line, cell
from htctune.access.runs import RunView
from htctune.log import score
from htctune.storage.record import is_number
from htctune.tasks import main_metrics

CHARTS = {"loss": "Training loss", "eval_loss": "Validation loss", "eval_accuracy": "Validation accuracy"}
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555"]
WIDTH, HEIGHT, MAX_POINTS = 360, 220, 500
MAX_CLASSES = 25


def render_page(rows: list[Line], runs: list[RunView], members: dict[str, list[str]] | None = None) -> str:
    """The `members` of a row, which are its seeds and folds, share its colour."""
    colours = {
        name: COLOURS[index % len(COLOURS)]
        for index, row in enumerate(rows)
        for name in [row["run"], *(members or {}).get(row["run"], [])]
    }
    histories = [(run, run.history()) for run in runs if run.name in colours]
    tasks = [run.record.settings.get("task") for run, _ in histories if run.record]
    charts = [
        chart for metric in dict.fromkeys([*CHARTS, *main_metrics(tasks)]) if (chart := _chart(metric, histories))
    ]
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(), autoescape=True)
    tests = {run.name: run.record.test for run in runs if run.record and run.record.test.get("metrics")}
    tests = {name: tests[name] | _matrix(tests[name]) for name in colours if name in tests}
    texts = {"cell": cell, "score": score, "listed": _listed}
    return template.render(rows=rows, colours=colours, charts=charts, tests=tests, width=WIDTH, height=HEIGHT, **texts)


def _matrix(test: dict[str, Any]) -> dict[str, Any]:
    """The confusion matrix or, where that would not fit a page, its largest cells off the diagonal."""
    cells = {(truth, guess): count for truth, guess, count in test["confusion"]}
    order = [*test.get("order", []), *(line["label"] for line in test.get("classes", []))]
    truths, guesses = (
        sorted(set(side), key=lambda name: order.index(name) if name in order else len(order))
        for side in (list(zip(*cells, strict=True)) or [(), ()])
    )
    if len(set(truths + guesses)) <= MAX_CLASSES:
        return {
            "guesses": guesses,
            "matrix": {truth: [cells.get((truth, each), 0) for each in guesses] for truth in truths},
        }
    confusions = [line for line in test["confusion"] if line[0] != line[1]]
    return {"confusions": sorted(confusions, key=lambda line: -line[2])[:MAX_CLASSES]}


def _listed(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(_listed, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _chart(metric: str, histories: list[tuple[RunView, list[dict[str, Any]]]]) -> dict[str, Any] | None:
    series = [
        (run, [(e["step"], e[metric]) for e in history if is_number(e.get(metric))]) for run, history in histories
    ]
    series = [(run, points) for run, points in series if points]
    if not series:
        return None
    steps, values = zip(*(point for _, points in series for point in points), strict=True)
    x_ticks, y_ticks = _ticks(0, max(5, *steps)), _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(step / x_ticks[-1] * WIDTH, 1)

    def y(value: float) -> float:
        return round((y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0]) * HEIGHT, 1)

    lines = []
    for run, points in series:
        restarts = [start.from_step for start in run.record.starts[1:]] if run.record else []
        shown = [*points[: -1 : math.ceil(len(points) / MAX_POINTS)], points[-1]]
        lines.append(
            {
                "run": run.name,
                "points": [(x(step), y(value)) for step, value in shown],
                "restarts": [(step, x(step), y(_value_at(points, step))) for step in restarts if step <= x_ticks[-1]],
            }
        )
    axes = {"x": [(f"{tick:,.0f}", x(tick)) for tick in x_ticks], "y": [(f"{tick:g}", y(tick)) for tick in y_ticks]}
    return {"title": CHARTS.get(metric, f"Validation {metric.removeprefix('eval_')}"), "lines": lines} | axes


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that span the range."""
    rough = (high - low or 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(first + 1, math.ceil(high / gap)) + 1)]


def _value_at(points: list[tuple[int, float]], step: int) -> float:
    after = bisect.bisect(points, (step, math.inf))
    (x0, y0), (x1, y1) = points[max(after - 1, 0)], points[min(after, len(points) - 1)]
    return y0 if x0 == x1 else y0 + (y1 - y0) * (step - x0) / (x1 - x0)
