"""Finds a sweep by its name, and says how a study is doing."""

from pathlib import Path

from htctune.cli.runs.views import EXACTLY, is_held_by_stop, run_names, runs_of_sweep
from htctune.cli.study import dag
from htctune.cli.study.close_call import doubt_about_choice
from htctune.cli.study.study_plan import COMMAND, DISPUTED, REPORT, Stage, Study
from htctune.cli.study.sweep_file import name_of
from htctune.log import score
from htctune.storage.store import MODEL, PREDICTIONS, run_folder

GO_ON = "The same `htctune sweep` goes on from what is finished."


def sweep_named(word: str) -> str | None:
    """Returns the sweep that a name or a file stands for, if any. A run by the same name comes first."""
    name = name_of(Path(word)) if Path(word).is_file() else word
    return name if word not in run_names() and runs_of_sweep(name) else None


def names_and_patterns(words: list[str]) -> list[str]:
    """Turns a command's words into patterns for `find_runs`.

    A study's name stands for its own runs, and not for all that begin with it.
    """
    patterns = []
    for word in words:
        name = sweep_named(word)
        study = Study.read(name) if name else None
        patterns += [f"{run}{EXACTLY}" for run in run_names() if study.has_run(run)] if study else [name or word]
    return patterns


def is_at_work(study: Study) -> bool:
    return bool((event := dag.last_event(study)) and event.state in ("idle", "running"))


def describe(study: Study) -> str:
    if study.is_finished:
        return _describe_end(study)
    event, titles = dag.last_event(study), [stage.title for stage in study.stages]
    at = f" at {Stage(study.stage).title}" if study.stage else ""
    if study.error:
        return f"The study {study.name} has stopped{at}. {study.error}\n{GO_ON}"
    if event and is_held_by_stop(event):
        return f"The study {study.name} is held{at}, since `htctune stop` was cut off.\nFix: htctune stop {study.name}"
    if event and event.is_queued and (stage := dag.last_event_of_stage(study)) and stage.state == "held":
        event = stage
    if event and event.state == "held":
        reason = event.details.get("HoldReason", "")
        return f"The study {study.name} is held{at}. ({reason})\nFix: condor_release {event.job_id}"
    if event and event.is_queued:
        now = f", and has reached {Stage(study.stage).title}" if study.stage else ""
        return f"The study {study.name} is under way{now}. Its stages are: {', '.join(titles)}."
    return f"The study {study.name} was stopped or removed{at}. {GO_ON}"


def _describe_end(study: Study) -> str:
    chosen = study.contenders[0]
    best = study.outcomes[study.search[-1].name][chosen].score or 0
    lines = [
        f"The study {study.name} has finished. It chose {study.title_of(chosen)}, with {study.metric} {score(best)}."
    ]
    lines += filter(None, [doubt_about_choice(study)])
    if study.failures:
        failed = f"{len(study.failures)} of its {len(study.settings)} settings failed, and could not be chosen."
        lines.append(f"{failed} To try them again, add --retry to the same `htctune sweep`.")
    lines.append(f"Report: {study.folder / REPORT}")
    folder = run_folder(study.settings[chosen][0])
    lines.append(f"Model: {folder / MODEL}" if (folder / MODEL).is_dir() else f"Results: {folder}")
    if study.prediction:
        lines.append(f"Labelled corpus: {run_folder(study.prediction) / PREDICTIONS}")
    for what, name in {"Labels to look at again:": DISPUTED, "To repeat the study, see": COMMAND}.items():
        lines += [f"{what} {study.folder / name}"] * (study.folder / name).exists()
    return "\n".join(lines)
