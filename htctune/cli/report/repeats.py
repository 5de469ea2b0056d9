"""Makes one line of the report from the runs that differ only in seed or fold, so that luck is not ranked."""

import json
from collections.abc import Collection, Iterable
from statistics import mean, stdev
from typing import Any

from htctune.storage.record import Record, is_number
from htctune.storage.sweep_membership import SweepMembership

Line = dict[str, Any]  # of the table, by column
VARIED = {"seed": 42, "fold": None}  # with their defaults
SCORES = ("eval_", "test_")
ENDS = ("_low", "_high")  # of a test score's interval
SPREAD = "_sd"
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
        taken = groups.setdefault(setting or name, {}).setdefault(_repeat_of(record), name)
        if taken != name:
            groups[name] = {(): name}
    return [list(group.values()) for group in groups.values()]


def label_of(group: list[str]) -> str:
    return group[0] if len(group) == 1 else f"{group[0]} +{len(group) - 1}"


def summary_of(lines: list[Line], records: list[Record], swept: int = 0) -> Line:
    """Returns means and standard deviations over the finished runs, or over all if they have paused at one point.

    `swept` is how many runs the setting's sweep has planned.
    """
    # Folds differ a little in their steps, so their pauses are told by what was asked for.
    asked = [record.settings.get("pause_at_step") for record in records]
    states = {(line["state"], pause) for line, pause in zip(lines, asked, strict=True)}
    is_one_pause = len(states) == 1 and lines[0]["state"] == "paused"
    counted = [line for line in lines if line["state"] in FINISHED or is_one_pause]
    seeds = {_repeat_of(record)[0] for record in records}
    planned = max(swept, len(seeds) * (records[0].identity.get("folds") or 1))
    state = "paused" if is_one_pause else "finished"
    if planned == 1:
        counted, state = lines, lines[0]["state"]
    elif len(counted) < planned:
        state = f"{len(counted)} of {planned} {state}"

    if len(set(map(_script_of, records))) > 1:
        state += ", with changed code"

    summary: Line = {"run": label_of([line["run"] for line in lines]), "state": state, "runs": len(counted)}
    for name in (name for name in lines[0] if name not in summary):
        if not name.startswith(SCORES) or name in records[0].settings:
            summary[name] = _each_once(line[name] for line in lines)
        elif name.startswith("test_") and name.endswith(ENDS):  # an interval is one model's, and has no mean
            summary[name] = counted[0][name] if len(counted) == 1 else None
        else:
            values = [line[name] for line in counted]
            is_whole = bool(values) and all(map(is_number, values))
            summary[name] = mean(values) if is_whole else None
            summary[name + SPREAD] = stdev(values) if is_whole and len(values) > 1 else None
    return summary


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


def _repeat_of(record: Record) -> tuple:
    return tuple(record.settings.get(name, default) for name, default in VARIED.items())


def _each_once(values: Iterable[Any]) -> Any:
    distinct = list({repr(value): value for value in values}.values())
    if all(map(is_number, distinct)):
        distinct.sort()
    return distinct[0] if len(distinct) == 1 else ", ".join(map(str, distinct))
