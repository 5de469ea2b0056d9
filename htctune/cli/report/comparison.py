"""Puts together what the report says of some runs: their ranked table, their methods and their warnings."""

from dataclasses import replace
from functools import cached_property

from htctune.cli.report.markup import as_latex, as_markdown
from htctune.cli.report.methods import methods_paragraph
from htctune.cli.report.ranking import as_csv, by_setting, ranking, with_baselines, with_flags
from htctune.cli.report.repeats import Line
from htctune.cli.report.score_table import ScoreTable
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
        self.views = {run.name: run for run in runs}
        self.studies = [study for study in studies or [] if self.views.keys() & study.values.keys()]
        each_run = ranking(runs, sort_by)
        judged = {run for study in self.studies for run in study.values}
        settings, groups = (each_run, {}) if by_run else by_setting(each_run, runs, sort_by, judged)
        self.each_run, settings = (self._judged(rows, keeps_order=bool(sort_by)) for rows in (each_run, settings))
        # The runs of each row, and their records
        self.members = {row["run"]: groups.get(row["run"], [row["run"]]) for row in settings}
        records = {run.name: with_flags(run, run.record) for run in runs if run.record}
        self.records = {name: [records[run] for run in group] for name, group in self.members.items()}
        self.settings = with_baselines(settings, self.records)
        ranked_by = [*(study.metric for study in self.studies), *([sort_by, f"eval_{sort_by}"] if sort_by else [])]
        self.table = ScoreTable(self.settings, [each for group in self.records.values() for each in group], ranked_by)
        self.first = self.settings[0]

    def as_text(self, format: str, by_setting: bool = False) -> str:
        """Returns the table in that format. CSV and JSON have a row for each run, unless `by_setting` is set."""
        if format in ("markdown", "latex"):
            write = as_markdown if format == "markdown" else as_latex
            return write(self.table.texts(for_paper=True), self.table.legend())
        rows = self.settings if by_setting else self.each_run
        return as_csv(rows) if format == "csv" else to_json(rows, indent=2)

    def methods(self) -> str:
        """Describes how the first row's models were made, and chosen."""
        studies = (study for study in self.studies if self.first["run"] in study.settings.get(study.chosen or "", []))
        study = next(studies, None)
        return methods_paragraph(self.records[self.first["run"]], study)

    @cached_property
    def disputed(self) -> list[Line]:
        """The labels that the first row's models dispute, if they have validated on every row."""
        records = self.records[self.first["run"]]
        if not (records[0].settings.get("folds") and "task" in records[0].settings):
            return []
        from htctune.cli.paper.disputed import disputed_labels  # which is slow to import

        return disputed_labels(records)

    def warnings(self) -> list[str]:
        """Lists what is amiss with the studies' choices, and with the models in the first rows."""
        first = [name for group in list(self.members.values())[:MAX_WARNED] for name in group]
        doubts = filter(None, map(doubt_about_choice, self.studies))
        return [*doubts, *(warning for name in first for warning in self.views[name].warnings)]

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
        if len(self.studies) == 1 and verdicts.keys() >= {row["run"] for row in rows}:
            rows = [{name: value for name, value in row.items() if name not in OF_THE_TEST} for row in rows]
            places = {run: place for place, run in enumerate(verdicts)}
            rows.sort(key=lambda row: 0 if keeps_order else places[row["run"]])
        return [{"run": row["run"], "outcome": verdicts.get(row["run"])} | row for row in rows]
