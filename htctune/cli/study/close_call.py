"""Tells whether a study had too few validation rows to tell its best settings apart."""

import math

from htctune.cli.report.methods import validation_rows
from htctune.cli.report.repeats import ends_of_mean, repeat_of
from htctune.cli.runs.views import view_of
from htctune.cli.study.study_plan import Study
from htctune.log import score


def doubt_about_choice(study: Study) -> str | None:
    """Compares the gap between the best two, at the last stage that had both, with the margin of the chosen one."""
    stage = next((stage for stage in reversed(study.search) if study.ranked(stage)[1:]), None)
    records = [
        record for run in study.settings.get(study.chosen or "", []) if (record := view_of(run, None, None).record)
    ]
    rows = sum({repeat_of(record)[1]: validation_rows(record) for record in records}.values())
    if not (stage and rows):
        return None
    best, second = (study.outcomes[stage.name][name].score or 0 for name in study.ranked(stage)[:2])
    scores = {repeat_of(record): record.metrics for record in records}
    low, high = ends_of_mean(study.metric, scores, records[0].settings.get("task")).values()
    # A loss has no interval. Its rows usually differ by about as much as their mean.
    margin = abs(best) / math.sqrt(rows) if low is None or high is None else (high - low) / 2
    if abs(best - second) >= margin:
        return None
    advice = "" if records[0].settings.get("folds") else " With `folds: 5`, a study validates on every row."
    return (
        f"{rows:,} validation rows are too few to tell the best two settings of {study.name} apart. "
        f"Their {study.metric} differs by {score(abs(best - second))}, and is uncertain by {score(margin)}.{advice}"
    )
