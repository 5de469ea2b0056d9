"""Draws the estimates by group, with a chart for each label."""

import math
from typing import Any

from htctune.cli.paper.estimate import MEAN
from htctune.cli.paper.tables import Result
from htctune.cli.report.charts import HEIGHT, WIDTH, ticks, y_of
from htctune.cli.report.html_file import render

VALUES = ("counted", "estimate", "low", "high")
MAX_CHARTS, MAX_NAMES = 100, 12  # the latter along an axis


def page_of(result: Result, name: str, by: str) -> str:
    lines: dict[str, list[dict[str, Any]]] = {}
    for line in result.lines:
        lines.setdefault(line["label"], []).append(line)
    commonest = sorted(lines, key=lambda label: -sum(line["counted"] for line in lines[label]))[:MAX_CHARTS]
    is_mean = list(lines) == [MEAN]
    return render(
        "estimates.html",
        title=f"{'The mean' if is_mean else 'The proportion of each label'} in {name}, by {by}",
        charts=[_chart(lines[label], is_mean) | {"label": label} for label in lines if label in commonest],
        undrawn=len(lines) - len(commonest),
        legend=result.legend,
        width=WIDTH,
        height=HEIGHT,
    )


def _chart(lines: list[dict[str, Any]], is_mean: bool) -> dict[str, Any]:
    values = [line[name] for line in lines for name in VALUES if line[name] is not None]
    axis = ticks(min(values) if is_mean else 0, max(values))
    points = [
        {"group": line["group"], "x": round((index + 0.5) / len(lines) * WIDTH, 1)}
        | {"is_named": index % math.ceil(len(lines) / MAX_NAMES) == 0}
        | {name: None if line[name] is None else y_of(axis, line[name]) for name in VALUES}
        for index, line in enumerate(lines)
    ]
    labels = [(f"{tick:g}" if is_mean else f"{100 * tick:g}%", y_of(axis, tick)) for tick in axis]
    return {"points": points, "y": labels}
