"""Works out the lines and axes of the report's charts."""

import bisect
import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from htctune.cli.runs.views import RunView
from htctune.storage.record import is_number

WIDTH, HEIGHT, MAX_POINTS = 360, 220, 500

Points = list[tuple[int, float]]


@dataclass
class Curves:
    """The curves of one run, thinned out, so that its whole history need not stay in memory."""

    run: RunView
    points: dict[str, Points]  # by metric

    @classmethod
    def of(cls, run: RunView, metrics: list[str], most_points: int = MAX_POINTS) -> "Curves":
        history, record = run.history(), run.record
        if record and record.state == "paused" and record.evaluation and record.evaluation not in history:
            history.append(record.evaluation)
        points = {name: [(e["step"], e[name]) for e in history if is_number(e.get(name))] for name in metrics}
        return cls(run, {name: _thinned(each, most_points) for name, each in points.items() if each})


def chart_of(metric: str, runs: list[Curves]) -> dict[str, Any] | None:
    series = [(each.run, each.points[metric]) for each in runs if metric in each.points]
    if not series:
        return None
    # The loss of a run that has diverged would flatten all the others.
    sound = [points for run, points in series if run.state != "failed"] or [points for _, points in series]
    values = [value for points in sound for _, value in points]
    x_ticks = ticks(0, max(5, *(points[-1][0] for _, points in series)))
    y_ticks = ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(step / x_ticks[-1] * WIDTH, 1)

    y = partial(y_of, y_ticks)
    lines = [
        {
            "run": run.name,
            "points": [(x(step), y(value)) for step, value in points],
            "restarts": [(step, x(step), y(_value_at(points, step))) for step in _restarts(run) if step <= x_ticks[-1]],
        }
        for run, points in series
    ]
    axes = {"x": [(f"{tick:,.0f}", x(tick)) for tick in x_ticks], "y": [(f"{tick:g}", y(tick)) for tick in y_ticks]}
    return {"lines": lines} | axes


def _restarts(run: RunView) -> list[int]:
    starts = run.record.starts if run.record else []
    return [start.from_step for before, start in itertools.pairwise(starts) if before.reason != "paused"]


def _thinned(points: Points, most: int) -> Points:
    return [*points[: -1 : math.ceil(len(points) / most)], points[-1]]


def ticks(low: float, high: float) -> list[float]:
    """Returns about five round numbers that span the range."""
    rough = (high - low or 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(first + 1, math.ceil(high / gap)) + 1)]


def y_of(axis: list[float], value: float) -> float:
    """Gives the value's distance from the top of a chart with these ticks."""
    share = (axis[-1] - value) / (axis[-1] - axis[0])
    return round(min(max(share, 0), 1) * HEIGHT, 1)


def _value_at(points: Points, step: int) -> float:
    after = bisect.bisect(points, (step, math.inf))
    (x0, y0), (x1, y1) = points[max(after - 1, 0)], points[min(after, len(points) - 1)]
    return y0 if x0 == x1 else y0 + (y1 - y0) * (step - x0) / (x1 - x0)
