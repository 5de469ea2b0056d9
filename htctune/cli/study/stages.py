"""Which jobs each stage of a study needs, and what it makes of their results. Choices rest on validation scores."""

from collections.abc import Callable
from statistics import mean
from typing import Any

from htctune.cli.runs.views import inventory_of
from htctune.cli.spread.of_a_model import ShardedPrediction
from htctune.cli.spread.sharded import UNNAMED
from htctune.cli.study.input_checksums import OF_SETTINGS, cached_fingerprint, checksums_now
from htctune.cli.study.reuse import has_work_left, pause_of
from htctune.cli.study.study_plan import OF_THE_TEST, PREDICT, TEST, Outcome, Stage, Study
from htctune.cli.submit.request import Request
from htctune.data.sources import PINS
from htctune.errors import UserError
from htctune.log import log, score
from htctune.storage.record import Record, is_number
from htctune.storage.store import run_folder
from htctune.storage.sweep_membership import SweepMembership

# Why a run's job of this stage has ended without its result. None if it had no job, or that has not ended.
Failures = Callable[[str], str | None]


def work_of(study: Study, stage: Stage) -> list[Request]:
    if stage.name == PREDICT:
        prediction = _prediction(study)
        is_whole = prediction.plan and prediction.plan.gather(mends=True)
        return [] if is_whole else prediction.requests(int((study.predict or {})["jobs"]), set(), look_only=False)
    settings = study.contenders if stage.name == TEST else study.entrants(stage)
    requests = [request for setting in settings for request in requests_of(study, stage, setting)]
    for request in requests:
        _refuse_a_head_start(request, study)
    return list(filter(has_work_left, requests))


def conclude(study: Study, stage: Stage, failures: Failures = lambda _: None) -> bool:
    """Notes a stage's outcomes, and returns whether it is over.

    If not, all its settings have failed, and others can take their place.
    """
    reasons = {request.run: failures(request.run) for request in work_of(study, stage)}
    if missing := [run for run, reason in reasons.items() if not reason]:
        raise UserError(f"{missing[0]} has had no job, or its job has not ended. HTCondor may have refused it.")
    if stage.name in (TEST, PREDICT):
        for run, reason in reasons.items():
            raise UserError(f"{run} has failed. {reason}")
        return True

    if entrants := study.entrants(stage):
        _require_same_inputs(study)
        outcomes = study.outcomes.setdefault(stage.name, {})
        outcomes |= {setting: _outcome(study, stage, setting, reasons) for setting in entrants}
        _log_outcomes(study, stage, entrants)
    if not (study.ranked(stage) or study.entrants(stage)):
        last = list(study.outcomes[stage.name].values())[-1]
        raise UserError(f"Every setting has failed at {stage.title}. {last.failure}")
    return bool(study.ranked(stage))


def requests_of(study: Study, stage: Stage, setting: str) -> list[Request]:
    base, requests = Request(study.name, study.macros, script_flags=study.flags), []
    left_out = OF_THE_TEST if study.has_test and stage.name != TEST and len(study.settings) > 1 else ()
    for run in study.settings[setting]:
        values = {name: value for name, value in study.values[run].items() if name not in left_out}
        requests.append(
            base.with_values(run, values | ({"pause_at_step": str(stage.fraction)} if stage.fraction < 1 else {}))
        )
    return requests


def require_unchanged_inputs(study: Study) -> None:
    """Refuses to go on if an input file has changed.

    Each job gets the files as they are when it starts, and scores on different data cannot be compared.
    """
    pin, changed = cached_fingerprint(), []
    for run in study.values:
        if membership := SweepMembership.read(run_folder(run)):
            now = checksums_now(membership.inputs, pin)
            if names := [name for name in now if now[name] != membership.inputs[name]]:
                membership.inputs |= dict.fromkeys(names, "unknown")  # its jobs may have had either version
                membership.write(run_folder(run))
                changed += names
    if changed:
        raise UserError(f"{changed[0]} has changed since the study began, so its runs cannot be compared.")


def _require_same_inputs(study: Study) -> None:
    """Refuses runs that name the same model or data but have had different content, also if that is on the Hub."""
    first: dict[tuple, Record] = {}
    for inventory in map(inventory_of, study.values):
        if not (inventory.record and inventory.has_work):
            continue
        for pin, setting in zip(PINS, OF_SETTINGS, strict=True):
            if (name := inventory.record.settings.get(setting)) is None:
                continue
            other = first.setdefault((pin, name, inventory.record.settings.get("model_revision")), inventory.record)
            if other.identity.get(pin) != inventory.record.identity.get(pin):
                raise UserError(
                    f"{name} has changed between {other.run} and {inventory.record.run}, so they cannot be compared. "
                    "If it is on the Hub, give the sweep file a new name."
                )


def _refuse_a_head_start(request: Request, study: Study) -> None:
    record = request.inventory().record
    if record and (pause := pause_of(request, record)) and record.step > pause:
        raise UserError(
            f"{request.run} has trained past step {pause} already, so it cannot be compared with the others there. "
            f"For a new search, give the sweep file a name other than {study.name}."
        )


def _outcome(study: Study, stage: Stage, setting: str, reasons: dict[str, str | None]) -> Outcome:
    """Returns a setting's mean score in a stage, or its failure.

    A setting that lacks a run has no score, since its mean would lack the hard fold or the unlucky seed.
    """
    scores: list[Any] = []
    losses: list[Any] = []
    for request in requests_of(study, stage, setting):
        record = request.inventory().record
        if request.run in reasons or not record:
            return Outcome(failure=f"{request.run}: {reasons.get(request.run)}")
        metrics = record.metrics if record.state == "finished" else record.evaluation
        if not is_number(metrics.get(study.metric)):
            found = [name for name, value in metrics.items() if name.startswith("eval_") and is_number(value)]
            others = f", only {', '.join(found)}" if found else ""
            return Outcome(failure=f"{request.run}: It has no finite {study.metric}{others}.")
        scores.append(metrics[study.metric])
        losses.append(metrics.get("eval_loss"))
    return Outcome(mean(scores), mean(losses) if all(map(is_number, losses)) else None)


def _log_outcomes(study: Study, stage: Stage, entrants: list[str]) -> None:
    for setting, verdict in study.verdicts().items():
        if setting in entrants:
            outcome = study.outcomes[stage.name][setting]
            found = outcome.failure if outcome.score is None else f"{study.metric} {score(outcome.score)}"
            log.info(f"{stage.title.capitalize()}: {study.title_of(setting)}: {verdict}. {found}")


def _prediction(study: Study) -> ShardedPrediction:
    """Returns the prediction that ends the study, by the chosen setting's first run.

    Its best run would be the one with the easiest fold, or the luckiest seed.
    """
    values = dict(study.predict or {})
    del values["jobs"]
    run = study.settings[study.contenders[0]][0]
    for name in study.values[run].keys() & {"max_new_tokens", "all_scores"}:  # so that these are like the test's
        values.setdefault(name, study.values[run][name])
    macros = {name: value for name, value in study.macros.items() if name not in ("wandb", "model_to")} | {
        "script": values.pop("script")
    }
    macros["gpus"] = "0" if macros.get("gpus") == "0" else "1"
    macros["secrets"] = macros.get("secrets", study.macros.get("wandb", "false"))
    prediction = ShardedPrediction(run, values["input_file"], Request(UNNAMED, macros, values))
    study.prediction = prediction.request.run
    return prediction
