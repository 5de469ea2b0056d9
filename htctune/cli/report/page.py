"""The report as one HTML page, with its charts drawn in SVG, so that it opens anywhere."""

from typing import Any

from htctune.cli.report.charts import HEIGHT, MAX_POINTS, WIDTH, Curves, chart_of
from htctune.cli.report.comparison import Comparison
from htctune.cli.report.html_file import render
from htctune.cli.report.methods import describe_methods
from htctune.cli.report.pooled_test import pooled
from htctune.cli.report.ranking import with_baselines
from htctune.cli.report.score_table import heading
from htctune.cli.runs.views import RunView
from htctune.cli.study.study_plan import Study
from htctune.log import score
from htctune.tasks import main_metrics
from htctune.tasks.metrics.scoring import describe_left_out

CHARTS = {"loss": "Training loss", "eval_loss": "Validation loss", "eval_accuracy": "Validation accuracy"}
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555"]
GREY = "#c4c4c4"  # of the rows after those
MAX_CURVES, MAX_CURVES_OF_A_ROW, MAX_TESTS, MAX_DISPUTED = 100, 10, 20, 20  # so that the page stays readable
SHOWN_CHARACTERS = 300


def render_page(comparison: Comparison) -> str:
    """Returns the report's HTML. The runs of a row, which are its seeds and folds, share its colour."""
    groups, studies, table = comparison.members, comparison.studies, comparison.table
    palette = COLOURS + [GREY] * len(groups)
    drawn = [comparison.views[name] for group in groups.values() for name in group[:MAX_CURVES_OF_A_ROW]][:MAX_CURVES]
    metrics = [*CHARTS, *main_metrics(record.settings.get("task") for record in table.records)]
    metrics += [study.metric for study in studies]
    if any("task" not in record.settings for record in table.records):  # an own script has its own scores
        metrics += [name for name in table.scores if name.startswith("eval_")][:3]
    names = {row["run"]: table.name_of(row) for row in table.models}
    tests = {
        row: found
        for row, records in comparison.records.items()
        if (found := [record.test for record in records if record.test.get("metrics")])
    }
    return render(
        "page.html",
        first=comparison.first,
        names=names,
        result=_result(comparison),
        table=table,
        colours={name: palette[index] for index, group in enumerate(groups.values()) for name in group},
        warnings=comparison.warnings(),
        describe_left_out=describe_left_out,
        studies=[(study, _search_of(study, groups, set(tests))) for study in studies],
        charts=_charts(list(dict.fromkeys(metrics)), drawn),
        undrawn=len(table.records) - len(drawn),
        paragraph=comparison.methods(),
        methods=describe_methods(table.records),
        tests={row: pooled(found) for row, found in list(tests.items())[:MAX_TESTS]},
        tests_left_out=max(len(tests) - MAX_TESTS, 0),
        disputed=comparison.disputed[:MAX_DISPUTED],
        width=WIDTH,
        height=HEIGHT,
        score=score,
        listed=_listed,
    )


def _result(comparison: Comparison) -> list[dict[str, Any]]:
    """Gives the first row's test scores beside its baseline's, or its validation scores if it has no test."""
    table, first = comparison.table, comparison.first
    _, *baseline = with_baselines([first], comparison.records)
    scores = [name for name in table.scores if first[name] is not None]
    return [
        {"name": heading(name), "own": table.cell(first, name), "baseline": baseline and table.cell(baseline[0], name)}
        for name in [name for name in scores if name.startswith("test_")] or scores
    ]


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


def _listed(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(_listed, value))
    return f"{value:.6g}" if isinstance(value, float) else str("" if value is None else value)[:SHOWN_CHARACTERS]
