"""Makes a study from a sweep file, and begins it or goes on with it."""

import os
import tempfile
from typing import Any

from htctune.cli.pool import condor
from htctune.cli.runs.views import inventory_of
from htctune.cli.spread.of_a_model import request_to_predict
from htctune.cli.study import dag, dag_scripts, replication, stages
from htctune.cli.study.reuse import has_work_left
from htctune.cli.study.study_plan import PREDICT, Outcome, Study
from htctune.cli.study.sweep_file import Sweep
from htctune.cli.submit.declaration import trainer_hooks
from htctune.cli.submit.frozen import Frozen
from htctune.cli.submit.request import Request
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.settings.task_facts import TaskFacts
from htctune.settings.values import convert
from htctune.storage.replacing import REPLACED
from htctune.storage.store import run_folder
from htctune.tasks import TASKS


def study_of(sweep: Sweep, retry: bool = False) -> Study:
    """Makes the sweep's study, with the choices that it has made so far. Nothing is written."""
    halving = convert("halving", sweep.options["halving"], int) if "halving" in sweep.options else None
    if halving is not None and halving < 2:
        raise UserError("`halving:` must be 2 or more: the best 1 in that many settings go on at each rung.")
    for name in ("start_over", "pause_at_step"):
        if any(name in request.values or f"--{name}" in request.script_flags for request in sweep.requests):
            raise UserError(
                f"A study starts and pauses its runs itself. Leave out {name}. To begin anew, rename the file."
            )
    study = Study(
        sweep.name,
        {setting: [request.run for request in runs] for setting, runs in sweep.settings.items()},
        *_goal(sweep),
        halving=halving,
        macros=sweep.base.macros | {"staging": sweep.base.staging},
        flags=sweep.base.script_flags,
        values={request.run: request.values for request in sweep.requests},
        has_test=any(request.test for request in sweep.requests),
        predict=_predict(sweep),
    )
    earlier = Study.read(sweep.name)
    if earlier and earlier.question == study.question:
        study.submissions = earlier.submissions
        study.outcomes = _outcomes_that_stand(earlier, retry)
    return study


def _outcomes_that_stand(earlier: Study, retry: bool) -> dict[str, dict[str, Outcome]]:
    """Returns the earlier outcomes that still count.

    Failures get another try if the user asks, or if their stage had no success. So do runs that were deleted.
    """
    deleted = {name for name, runs in earlier.settings.items() if not all(run_folder(run).exists() for run in runs)}
    emptied = {name for name, runs in earlier.settings.items() if not all(inventory_of(run).has_work for run in runs)}
    standing = {}
    for stage in earlier.search:
        outcomes, scored = earlier.outcomes.get(stage.name, {}), earlier.ranked(stage)
        names = outcomes if scored and not retry else scored
        standing[stage.name] = {name: outcomes[name] for name in names if name not in deleted | (emptied & {*scored})}
    return standing


def runs_to_come(study: Study, sweep: Sweep) -> list[Request]:
    """Lists the runs that may yet get a job. The checkpoints of the others may have been freed."""
    return [request for setting in study.contenders for request in sweep.settings[setting] if has_work_left(request)]


def first_jobs(study: Study) -> list[Request]:
    """Returns the requests of the first stage that has a run to send, as it would send them."""
    return next(filter(None, (stages.work_of(study, stage) for stage in study.stages if stage.name != PREDICT)), [])


def start(study: Study, sweep: Sweep) -> str | None:
    """Starts the study, and returns the cluster of its DAGMan, or None if nothing is left to do."""
    _require_a_free_queue(study)
    sweep.note_members()
    study.macros["script"] = _freeze(sweep.requests[0])
    if study.predict:
        study.predict["script"] = _freeze(request_to_predict([]))
    left = study.stages
    while left and not stages.work_of(study, left[0]):
        if stages.conclude(study, left[0]):
            left.pop(0)

    set_aside(study.name, unless=study)
    replication.keep_inputs(study, sweep, will_train=any(stage in study.search for stage in left))
    if left:
        return dag.submit(study, left)
    study.write()
    dag_scripts.finish(study)
    study.write()
    return None


def _goal(sweep: Sweep) -> tuple[str, bool]:
    """Returns the validation score to choose by, and whether a higher one is better."""
    given = [name for name in ("maximize", "minimize") if name in sweep.options]
    if len(given) > 1:
        raise UserError("Give `maximize:` or `minimize:`, not both.")
    if given:
        metric = convert(given[0], sweep.options[given[0]], str).removeprefix("eval_")
        if metric.startswith("test_"):
            raise UserError(
                "A setting that is chosen by its test score is no longer tested fairly. Name an eval_ score."
            )
        if sweep.base.uses_settings:
            _require_metric(sweep.requests[0], metric, given[0] == "maximize")
        return f"eval_{metric}", given[0] == "maximize"
    goals = set(map(_usual_goal, sweep.requests)) if sweep.base.uses_settings else {("eval_loss", False)}
    if len(goals) > 1:
        raise UserError("These settings watch different scores. Name the one to choose by: `maximize:` or `minimize:`.")
    return goals.pop()


def _usual_goal(request: Request) -> tuple[str, bool]:
    task, values = _task_of(request), request.values
    metric = str(values.get("metric_for_best_model") or task.main_metric()).removeprefix("eval_")
    usual = task.directions().get(metric, not metric.endswith("loss"))
    return f"eval_{metric}", convert("greater_is_better", values.get("greater_is_better") or str(usual), bool)


def _require_metric(request: Request, metric: str, is_higher_better: bool) -> None:
    known = _task_of(request).directions()
    hooks = trainer_hooks(request.script)
    if metric not in known and hooks is not None and not {"compute_metrics", "callbacks"} & set(hooks):
        raise UserError(f"There is no validation score {metric} to choose by. There are {', '.join(known)}.")
    if known.get(metric, is_higher_better) != is_higher_better:
        raise UserError(f"That would choose the worst {metric}. Write `{'min' if is_higher_better else 'max'}imize:`.")


def _task_of(request: Request) -> type[TaskFacts]:
    name = request.values.get("task") or Settings.task
    return TASKS.get(str(name), TaskFacts)  # the checks report one that is unknown


def _predict(sweep: Sweep) -> dict[str, Any] | None:
    if (given := sweep.options.get("predict")) is None:
        return None
    if not sweep.base.uses_settings or sweep.base.sends_model_to_url:
        raise UserError("`predict:` needs a model that train.py, or a copy of it, brings home. See htctune predict.")
    request_to_predict([])  # which refuses a kit that cannot
    values = dict(given) if isinstance(given, dict) else {"input_file": convert("predict", given, str)}
    values["jobs"] = convert("jobs", values.get("jobs") or "1", int)
    if not 1 <= values["jobs"] <= dag.MAX_JOBS_AT_ONCE or {"model_name_or_path", "start_over", "script"} & set(values):
        raise UserError("`predict:` takes a pattern, or input_file, jobs (1 to 1000) and settings for reading.")
    return values


def _require_a_free_queue(study: Study) -> None:
    if queued := sorted(study.values.keys() & condor.queued_jobs()):
        raise UserError(f"{queued[0]} is in the queue. Wait for it, or save its work with: htctune stop {study.name}")


def _freeze(request: Request) -> str:
    """Copies the code, so that every stage runs it as it is now. Returns the script's path in the copy."""
    frozen = Frozen([request])
    frozen.write()
    return str(frozen.folder / frozen.script.name)


def set_aside(name: str, unless: Study | None = None) -> None:
    """Sets aside an earlier study by this name, unless it has the same runs and way to choose as `unless`."""
    earlier = Study.read(name)
    if not earlier or (unless and earlier.question == unless.question):
        return
    REPLACED.mkdir(exist_ok=True)
    aside = tempfile.mkdtemp(prefix=f"{name}-study-", dir=REPLACED)
    earlier.folder.replace(aside)
    changed = [what for what, value in earlier.question.items() if unless and unless.question[what] != value]
    why = f"has another {' and another '.join(changed)} than before" if changed else "is now a plain grid"
    print(f"The study {name} {why}. All that was in its folder, with the report, is now in {os.path.relpath(aside)}.")
