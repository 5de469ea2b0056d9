"""The report as one HTML page, with its charts drawn in SVG, so that it opens anywhere."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import jinja2

from htctune.cli.report.charts import HEIGHT, MAX_POINTS, WIDTH, Curves, chart_of
from htctune.cli.report.methods import describe_methods
from htctune.cli.report.ranking import LEGEND, Line, cell
from htctune.cli.runs.views import RunView
from htctune.cli.study.study_plan import Study
from htctune.log import score
from htctune.tasks import main_metrics
from htctune.tasks.metrics.scoring import describe_left_out

CHARTS = {"loss": "Training loss", "eval_loss": "Validation loss", "eval_accuracy": "Validation accuracy"}
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555"]
GREY = "#c4c4c4"  # of the rows after those
MAX_CURVES, MAX_CURVES_OF_A_ROW, MAX_TESTS, MAX_CLASSES = 100, 10, 20, 25  # so that the page stays readable


def render_page(
    rows: list[Line],
    runs: list[RunView],
    members: dict[str, list[str]] | None = None,
    studies: list[Study] | None = None,
    warnings: Collection[str] = (),
) -> str:
    """Returns the report's HTML. The `members` of a row, which are its seeds and folds, share its colour."""
    views = {run.name: run for run in runs}
    groups = {row["run"]: (members or {}).get(row["run"], [row["run"]]) for row in rows}
    palette = COLOURS + [GREY] * len(rows)
    colours = {name: palette[index] for index, (label, group) in enumerate(groups.items()) for name in [label, *group]}
    records = {name: record for group in groups.values() for name in group if (record := views[name].record)}
    drawn = [views[name] for group in groups.values() for name in group[:MAX_CURVES_OF_A_ROW]][:MAX_CURVES]

    metrics = [*CHARTS, *main_metrics(record.settings.get("task") for record in records.values())]
    metrics += [study.metric for study in studies or []]
    if any("task" not in record.settings for record in records.values()):  # an own script has its own scores
        metrics += [name for name in rows[0] if name.startswith("eval_")][:3]
    tested = [name for name, record in records.items() if record.test.get("metrics")]
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(), autoescape=True)
    return template.render(
        rows=rows,
        colours=colours,
        legend=LEGEND,
        warnings=warnings,
        describe_left_out=describe_left_out,
        studies=[(study, _search_of(study, groups, set(tested))) for study in studies or []],
        charts=_charts(list(dict.fromkeys(metrics)), drawn),
        undrawn=len(records) - len(drawn),
        methods=describe_methods(list(records.values())),
        tests={name: records[name].test | _matrix(records[name].test) for name in tested[:MAX_TESTS]},
        tests_left_out=len(tested[MAX_TESTS:]),
        width=WIDTH,
        height=HEIGHT,
        cell=cell,
        score=score,
        listed=_listed,
    )


def _charts(metrics: list[str], runs: list[RunView]) -> list[dict[str, Any]]:
    """Makes a chart for each metric. The best run is drawn last, so that it lies on top."""
    most_points = MAX_POINTS if len(runs) <= 2 * len(COLOURS) else MAX_POINTS // 4
    curves = [Curves.of(run, metrics, most_points) for run in reversed(runs)]
    titles = {metric: CHARTS.get(metric, f"Validation {metric.removeprefix('eval_')}") for metric in metrics}
    return [chart | {"title": title} for metric, title in titles.items() if (chart := chart_of(metric, curves))]


def _search_of(study: Study, groups: dict[str, list[str]], tested: set[str]) -> list[dict[str, Any]]:
    """Returns a line for each setting of a study, with its score at each stage and the name of its row in the table."""
    labels = {run: label for label, group in groups.items() for run in group}
    lines, failures = [], study.failures
    for setting, verdict in study.verdicts().items():
        label = next((labels[run] for run in study.settings[setting] if run in labels), setting)
        outcomes = [study.outcomes.get(stage.name, {}).get(setting) for stage in study.search]
        line = {"label": label, "verdict": verdict, "outcomes": outcomes, "failure": failures.get(setting)}
        lines.append(line | {"is_tested": not tested.isdisjoint(study.settings[setting])})
    return lines


def _matrix(test: dict[str, Any]) -> dict[str, Any]:
    """Returns the confusion matrix or, where that would not fit a page, its largest cells off the diagonal."""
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
