"""Makes one line of the report from the runs that differ only in seed or fold, so that luck is not ranked."""

import json
from collections.abc import Collection, Iterable
from statistics import mean, stdev
from typing import Any

from htctune.storage.record import Record, is_number
from htctune.storage.sweep_membership import SweepMembership
from htctune.tasks import TASKS
from htctune.tasks.metrics.intervals import Interval, over_folds, over_runs
from htctune.tasks.metrics.scoring import BASELINE

Line = dict[str, Any]  # of the table, by column
VARIED = {"seed": 42, "fold": None}  # with their defaults
SCORES = ("eval_", "test_")
ENDS = ("_low", "_high")  # of a score's interval
SPREAD = "_sd"
EVAL_ROWS, TEST_ROWS = "n_eval", "n_test"
BASELINE_ROW = "baseline"  # in place of a state
FINISHED = ("finished", "undelivered")  # a run's scores stand when its model has been moved or deleted


def groups_of(
    records: dict[str, Record], memberships: dict[str, SweepMembership], judged: Collection[str]
) -> list[list[str]]:
    """Groups the names of the runs that differ only in seed or fold.

    A second run with the same seed and fold is no new evidence, so it stands alone.
    The runs that a study has `judged` together stay together.
    """
    groups: dict[str, dict[tuple, str]] = {}
    for name, record in sorted(records.items()):
        membership = memberships.get(name)
        setting = membership.setting if membership and name in judged else _setting_of(record, membership)
        taken = groups.setdefault(setting or name, {}).setdefault(repeat_of(record), name)
        if taken != name:
            groups[name] = {(): name}
    return [list(group.values()) for group in groups.values()]


def summary_of(lines: list[Line], records: list[Record], swept: int = 0) -> Line:
    """Returns the means over the finished runs, or over all if they have paused at one point.

    `swept` is how many runs the setting's sweep has planned.
    """
    # Folds differ a little in their steps, so their pauses are told by what was asked for.
    asked = [record.settings.get("pause_at_step") for record in records]
    states = {(line["state"], pause) for line, pause in zip(lines, asked, strict=True)}
    is_one_pause = len(states) == 1 and lines[0]["state"] == "paused"
    counted = [line for line in lines if line["state"] in FINISHED or is_one_pause]
    seeds = {repeat_of(record)[0] for record in records}
    planned = max(swept, len(seeds) * (records[0].identity.get("folds") or 1))
    state = "paused" if is_one_pause else "finished"
    if planned == 1:
        counted, state = lines, lines[0]["state"]
    elif len(counted) < planned:
        state = f"{len(counted)} of {planned} {state}"

    if len(set(map(_script_of, records))) > 1:
        state += ", with changed code"

    summary: Line = {"run": lines[0]["run"], "state": state, "runs": len(counted)}
    repeats = {line["run"]: repeat_of(record) for line, record in zip(lines, records, strict=True)}
    for name in lines[0]:
        if name in summary or name.startswith(BASELINE):
            continue
        if name == EVAL_ROWS:  # the folds have other rows each, and the seeds the same
            summary[name] = sum({repeats[line["run"]][1]: line[name] or 0 for line in counted}.values()) or None
        elif not name.startswith(SCORES) or name in records[0].settings:
            summary[name] = _each_once(line[name] for line in lines)
        else:
            values = [line[name] for line in counted]
            is_whole = bool(values) and all(map(is_number, values))
            summary[name] = mean(values) if is_whole else None
            summary[name + SPREAD] = stdev(values) if is_whole and len(values) > 1 else None
            if name + ENDS[0] in lines[0]:
                scored = {repeats[line["run"]]: line for line in counted}
                summary |= ends_of_mean(name, scored, records[0].settings.get("task"))
    return summary


def baseline_of(records: list[Record]) -> Line:
    """Gives the baseline's test scores. Each fold has a baseline of its own, and the seeds share it."""
    folds = {
        (None, repeat_of(record)[1]): scores
        for record in records
        if (scores := {name.replace(BASELINE, "test_", 1): value for name, value in baseline_scores(record).items()})
    }
    line: Line = {}
    for name in (name for name in next(iter(folds.values()), {}) if not name.endswith(ENDS)):
        values: list[Any] = [scores.get(name) for scores in folds.values()]
        line[name] = mean(values) if all(map(is_number, values)) else None
        line |= ends_of_mean(name, folds, records[0].settings.get("task"))
    return line and line | {TEST_ROWS: max(record.test.get("scored", 0) for record in records)}


def baseline_scores(record: Record) -> Line:
    return {name: value for name, value in record.metrics.items() if name.startswith(BASELINE) and record.test}


def ends_of_mean(name: str, lines: dict[tuple, Line], task: str | None) -> dict[str, float | None]:
    """Gives the ends of the interval of a score's mean. `lines` has each run's scores, by its seed and fold."""
    runs: dict[Any, list[Interval]] = {}
    for (seed, fold), line in lines.items():
        interval: Any = tuple(line.get(name + ending) for ending in ("", *ENDS))
        if not all(map(is_number, interval)):
            runs = {}
            break
        # A seed's folds together validate on all rows once. But each fold's model is tested on the same rows.
        runs.setdefault(seed if name.startswith("eval_") else (seed, fold), []).append(interval)
    if not runs:
        return dict.fromkeys(name + ending for ending in ENDS)
    _, low, high = over_runs(list(map(over_folds, runs.values())))
    least, most = TASKS[task].metrics.range_of(name.partition("_")[2]) if task in TASKS else (low, high)
    return {name + ENDS[0]: max(low, least), name + ENDS[1]: min(high, most)}


def _setting_of(record: Record, membership: SweepMembership | None) -> str | None:
    """Returns a key for all that shapes the scores, except the seed and the fold.

    It is None if the record may not tell, as with a script's own flags.
    """
    script = _script_of(record)
    if membership and membership.flags:
        return f"{membership.setting} {script}"
    if "task" not in record.settings or record.is_prediction:
        return None
    identity = {name: value for name, value in record.identity.items() if name not in VARIED}
    testing = [record.settings.get(name) for name in ("test_file", "test_split", "max_new_tokens", "answer_pattern")]
    return json.dumps([identity, testing, script, record.rules], sort_keys=True)


def _script_of(record: Record) -> str:
    return record.starts[-1].script if record.starts else record.id


def repeat_of(record: Record) -> tuple:
    return tuple(record.settings.get(name, default) for name, default in VARIED.items())


def _each_once(values: Iterable[Any]) -> Any:
    distinct = list({repr(value): value for value in values}.values())
    if all(map(is_number, distinct)):
        distinct.sort()
    return distinct[0] if len(distinct) == 1 else ", ".join(map(str, distinct))
