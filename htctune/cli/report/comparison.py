"""Puts the report together: the ranked table, in any of its formats, and the page."""

from dataclasses import replace

from htctune.cli.report.markup import as_latex, as_markdown
from htctune.cli.report.page import render_page
from htctune.cli.report.ranking import LEGEND, as_csv, by_setting, cell, ranking, with_intervals
from htctune.cli.report.repeats import Line
from htctune.cli.runs.views import RunView
from htctune.cli.spread.shard_plan import ShardPlan
from htctune.cli.study.close_call import doubt_about_choice
from htctune.cli.study.study_plan import OF_THE_TEST, Study
from htctune.storage.record import to_json
from htctune.storage.store import run_folder

MAX_WARNED = 5


def with_shards_joined(runs: list[RunView]) -> list[RunView]:
    """Puts one run, with the score of the whole, in place of the shards of each prediction."""
    views = {run.name: run for run in runs}
    for plan in (plan for plan in ShardPlan.all_here() if len(plan.rows) > 1):
        shards = [views.pop(run) for run in plan.rows if run in views]
        if shards and (record := shards[0].record) and "metrics" in plan.test:
            whole = replace(record, run=plan.name, step=plan.test["rows"], metrics=plan.test["metrics"], test=plan.test)
            whole.settings, whole.model_files = record.settings | {"input_file": "", "is_shard": False}, {}
            views[plan.name] = RunView(plan.name, whole, run_folder(plan.name), None)
    return list(views.values())


class Comparison:
    def __init__(
        self, runs: list[RunView], sort_by: str | None = None, by_run: bool = False, studies: list[Study] | None = None
    ) -> None:
        names = {run.name for run in runs}
        self.runs, self.studies = runs, [study for study in studies or [] if names & study.values.keys()]
        each_run = ranking(runs, sort_by)
        judged = {run for study in self.studies for run in study.values}
        settings, self.members = (each_run, {}) if by_run else by_setting(each_run, runs, sort_by, judged)
        self.each_run, self.settings = (self._judged(rows, keeps_order=bool(sort_by)) for rows in (each_run, settings))
        self.shown = with_intervals(self.settings)

    def texts(self) -> list[list[str]]:
        return [list(self.shown[0]), *([cell(name, value) for name, value in row.items()] for row in self.shown)]

    def as_text(self, format: str, by_setting: bool = False) -> str:
        """Returns the table in that format. CSV and JSON have a row for each run, unless `by_setting` is set."""
        if format in ("markdown", "latex"):
            return (as_markdown if format == "markdown" else as_latex)(self.texts(), LEGEND)
        rows = self.settings if by_setting else self.each_run
        return as_csv(rows) if format == "csv" else to_json(rows, indent=2)

    def as_page(self) -> str:
        return render_page(self.shown, self.runs, self.members, self.studies, self.warnings())

    def warnings(self) -> list[str]:
        """Lists what is amiss with the studies' choices, and with the models in the first rows."""
        views = {run.name: run for run in self.runs}
        first = [name for row in self.shown[:MAX_WARNED] for name in self.members.get(row["run"], [row["run"]])]
        doubts = filter(None, map(doubt_about_choice, self.studies))
        return [*doubts, *(warning for name in first for warning in views[name].warnings)]

    def _judged(self, rows: list[Line], keeps_order: bool) -> list[Line]:
        """Adds each row's outcome in its study, and sorts by that.

        A score at an early rung says little beside one at the end.
        """
        verdicts = {
            run: verdict
            for study in self.studies
            for setting, verdict in study.verdicts().items()
            for run in study.settings[setting]
        }
        if not verdicts:
            return rows
        first_runs = {row["run"]: self.members.get(row["run"], [row["run"]])[0] for row in rows}
        if len(self.studies) == 1 and verdicts.keys() >= set(first_runs.values()):
            rows = [{name: value for name, value in row.items() if name not in OF_THE_TEST} for row in rows]
            places = {run: place for place, run in enumerate(verdicts)}
            rows.sort(key=lambda row: 0 if keeps_order else places[first_runs[row["run"]]])
        return [{"run": row["run"], "outcome": verdicts.get(first_runs[row["run"]])} | row for row in rows]
