"""Says before the wait what a sweep will take: its jobs, its steps, and the room for its checkpoints."""

from statistics import mean

from htctune.cli.check.findings import Findings
from htctune.cli.check.quota import room_for
from htctune.cli.study.study_plan import PREDICT, TEST, Study
from htctune.cli.submit.request import Request
from htctune.log import size
from htctune.storage.store import MAX_CHECKPOINTS


def of_study(study: Study, requests: list[Request], findings: Findings) -> str:
    """Describes the jobs, steps and room that a whole study will take.

    `requests` are all its runs, of which an average one stands for those that go on.
    """
    repeats = len(requests) // len(study.settings)
    whole_run = _steps_of_a_run(requests, findings)
    lines, jobs, work, done = [], 0, 0.0, 0.0
    for stage in study.stages:
        runs = (study.predict or {})["jobs"] if stage.name == PREDICT else stage.settings * repeats
        line = f"{stage.title:<18}{runs:>5,} job(s)"
        if stage.name not in (TEST, PREDICT):
            added = runs * (stage.fraction - done)
            line += f"  {stage.settings:,} setting(s) train to {stage.fraction:.0%} of their steps"
            line += f": {added * whole_run:,.0f} steps" if whole_run else ""
            work, done = work + added, stage.fraction
        lines.append(line + "  (done)" * bool(study.ranked(stage) and not study.entrants(stage)))
        jobs += runs
    fraction = f", or {work / len(requests):.0%} of the full grid's" if study.search[1:] else ""
    lines.append(f"In all: {jobs:,} jobs, and {_work(work, whole_run)}{fraction}.")
    lines.append(f"The {'highest' if study.is_higher_better else 'lowest'} {study.metric} is chosen.")
    return "\n".join([*lines, _room(requests, findings)])


def of_grid(requests: list[Request], findings: Findings) -> str:
    work = _work(len(requests), _steps_of_a_run(requests, findings))
    return f"In all: {len(requests):,} jobs, and {work}.\n{_room(requests, findings)}"


def _steps_of_a_run(requests: list[Request], findings: Findings) -> float | None:
    """Returns the mean number of steps of a run, or None if the checks could not count the rows."""
    steps = []
    for request in requests:
        record, given = request.inventory().record, str(request.values.get("max_steps"))
        steps.append(
            (record and record.max_steps) or findings.steps.get(request.run) or (given.isdecimal() and int(given))
        )
    return mean(steps) if all(steps) else None


def _work(runs: float, whole_run: float | None) -> str:
    return f"about {runs * whole_run:,.0f} steps" if whole_run else f"the steps of {round(runs, 1):,g} whole runs"


def _room(requests: list[Request], findings: Findings) -> str:
    items, needed = room_for(len(requests), findings)
    amount = size(needed) if needed else f"{len(requests) * MAX_CHECKPOINTS:,} checkpoints of unknown size"
    if requests[0].staging:
        return f"Room on staging: at most {amount}, in {items:,} items."
    return f"Room on staging: none. The spool and results/ take at most {amount}."
