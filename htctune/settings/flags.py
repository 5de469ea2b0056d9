"""Turns a command line and a recipe into Settings, naming every mistake at once."""

import difflib
import json
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from htctune.errors import UserError
from htctune.settings.arguments import REFUSED_ARGUMENTS, TRAINER_DEFAULTS
from htctune.settings.declarations import JobSettings, Settings
from htctune.settings.mistakes import conflicts
from htctune.settings.task_facts import Tasks
from htctune.settings.values import convert


def declared_in(kind: type[JobSettings]) -> dict[str, Field]:
    return {field.name: field for field in fields(kind) if field.metadata}


OWN_FIELDS = declared_in(Settings)
JOB_SWITCHES = ("-w", "--use_wandb", "--start_over", "--deterministic")
JOB_OPTIONS = ("--checkpoint_minutes", "--pause_at_step")


def read_settings(arguments: list[str], tasks: Tasks, kind: type[Settings] = Settings) -> Settings:
    """Reads `RUN [flags]` for train.py. `kind` may declare further settings."""
    if {"-h", "--help"} & set(arguments):
        print(usage(tasks, kind))
        sys.exit(0)
    settings, problems = valid_settings(run_name(arguments), read_values(arguments[1:]), tasks, kind)
    raise_all(problems)
    return settings


def take_job_settings(arguments: list[str], declared: Collection[str]) -> JobSettings:
    """Takes `RUN` and the job's own flags out of sys.argv, and leaves the rest to the user's script."""
    name = run_name(arguments)
    taken, sys.argv[1:] = split_job_flags(arguments[1:], declared)
    typed, problems = typed_values(parse_flags(taken))
    raise_all(problems)
    return JobSettings(name, **typed)


def split_job_flags(flags: list[str], declared: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """Splits the flags into the job's and the script's. Both get one that the script has `declared` too.

    A script's own -w is its alone, since that often stands for its workers.
    """
    taken, left = [], []
    words = iter(flags)
    for word in words:
        name = word.partition("=")[0]
        is_the_jobs = name in JOB_SWITCHES + JOB_OPTIONS and not (name == "-w" and name in declared)
        group = [word, next(words, "")] if word in JOB_OPTIONS else [word]
        taken += group if is_the_jobs else []
        left += group if name in declared or not is_the_jobs else []
    return taken, left


def by_flag(words: list[str]) -> list[list[str]]:
    """Groups each flag with its values."""
    groups: list[list[str]] = []
    for word in words:
        if not groups or word.startswith("--") or word == "-w":
            groups.append([])
        groups[-1].append(word)
    return groups


def name_of(flag: str) -> str:
    return "use_wandb" if flag == "-w" else flag.lstrip("-").partition("=")[0].replace("-", "_")


def without_flags(words: list[str], names: Collection[str]) -> list[str]:
    return [word for group in by_flag(words) if name_of(group[0]) not in names for word in group]


def as_flags(values: dict[str, Any]) -> list[str]:
    """Turns values into flags for a script that reads its own.

    `true` gives the flag alone, and `null` leaves it out.
    """
    words = []
    for name, value in values.items():
        if isinstance(value, dict) or (isinstance(value, list) and not all(isinstance(each, str) for each in value)):
            words += [f"--{name}", json.dumps(value)]
        elif isinstance(value, list):
            words += [f"--{name}", *value]
        elif value in ("true", "True"):
            words += [f"--{name}"]
        elif value is not None:  # argparse would take -1e-3 for a flag
            words += [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]
    return words


def run_name(arguments: list[str]) -> str:
    if not arguments or arguments[0].startswith("-"):
        raise UserError(f"The run's name comes first, as in: {Path(sys.argv[0]).name} my-run [flags]")
    if Path(arguments[0]).suffix and Path(arguments[0]).is_file():
        raise UserError(f"{arguments[0]} is a file, and stands where the run's name belongs. Put a name before it.")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", arguments[0]):
        raise UserError(
            f"The run name {arguments[0]!r} is not a safe folder name. "
            "Use up to 100 letters, digits, '.', '_' and '-', starting with a letter or digit."
        )
    return arguments[0]


def read_values(words: list[str]) -> dict[str, Any]:
    """Returns the recipe's values with the flags laid over them, all still text."""
    from htctune.settings.yaml_file import read_yaml  # which a script with its own flags does without

    flags = parse_flags(words)
    if "config" not in flags:
        return flags
    return read_yaml(Path(convert("config", flags.pop("config"), str))) | flags


def parse_flags(words: list[str]) -> dict[str, Any]:
    flags: dict[str, list[str]] = {}
    values = None
    for word in words:
        if word == "-w" or word.startswith("--"):
            name, has_value, value = ("use_wandb" if word == "-w" else word[2:]).partition("=")
            values = flags[name.replace("-", "_")] = [value] if has_value else []
        elif values is None:
            raise UserError(f"Expected a flag such as --batch_size, but found {word!r}.")
        else:
            values.append(word)
    return {name: values[0] if len(values) == 1 else values for name, values in flags.items()}


def make_settings(run: str, values: dict[str, Any], tasks: Tasks) -> Settings:
    settings, problems = valid_settings(run, values, tasks)
    raise_all(problems)
    return settings


def valid_settings(
    run: str, values: dict[str, Any], tasks: Tasks, kind: type[Settings] = Settings
) -> tuple[Settings, list[str]]:
    """Makes settings from the values that are valid, and a message for each mistake. The first task is the default."""
    declared = declared_in(kind)
    typed, problems = typed_values(values, declared)
    if "task" in typed and typed["task"] not in tasks:
        problems.append(f"task must be one of {', '.join(tasks)}, not {typed.pop('task')!r}.")
    typed.setdefault("task", next(iter(tasks)))
    settings = kind(run, **{name: typed.pop(name) for name in declared if name in typed})
    problems += conflicts(settings, typed, tasks)

    task = tasks[settings.task]
    settings.model_name_or_path = settings.model_name_or_path or task.default_model
    if not settings.train_file and not settings.dataset_name:
        settings.train_file = task.sample
        if not task.sample:
            problems.append(f"--task {settings.task} has no bundled sample. Give train_file or dataset_name.")

    if "eval_steps" in typed:
        typed.setdefault("eval_strategy", "steps")
    settings.trainer = TRAINER_DEFAULTS | typed
    if settings.trainer["eval_strategy"] == "steps":
        settings.trainer.setdefault("eval_steps", settings.trainer["logging_steps"])
    return settings, problems


def usage(tasks: Tasks, kind: type[Settings]) -> str:
    lines = ["Usage: ./run.sh RUN [--config RECIPE.yaml] [flags]", "", *map(help_for, declared_in(kind).values())]
    lines += ["", *(f"  --task {name:<22}{task.summary()}" for name, task in tasks.items())]
    return "\n".join([*lines, "", "Any name from TrainingArguments works too, such as --learning_rate."])


def help_for(field: Field) -> str:
    default = f" Default: {field.default}." if field.default else ""
    return f"  --{field.name:<25}{field.metadata['help']}{default}"


def typed_values(values: dict[str, Any], own: Mapping[str, Field] = OWN_FIELDS) -> tuple[dict[str, Any], list[str]]:
    typed, problems = {}, []
    for name, text in values.items():
        try:
            field = own.get(name) or _field(name, own)
            if text is not None:
                value = convert(name, text, field.type)
                _check_minimum(name, value, field.metadata.get("minimum", 0))
                typed[name] = value
        except UserError as problem:
            problems.append(str(problem))
    return typed, problems


def _field(name: str, own: Mapping[str, Field]) -> Field:
    for reason, names in REFUSED_ARGUMENTS.items():
        if name in names:
            raise UserError(f"{name} cannot be set: {reason}.")
    from transformers import TrainingArguments

    known = dict(own) | {field.name: field for field in fields(TrainingArguments) if field.init}
    if name in known:
        return known[name]
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else "See docs/settings.md."
    raise UserError(f"There is no setting named {name}. {hint}")


def _check_minimum(name: str, value: Any, minimum: float | None) -> None:
    if name == "pause_at_step" and (value <= 0 or (value > 1 and value % 1)):
        raise UserError(f"{name} must be a whole number from 1 on, or a fraction of the run below 1, not {value}.")
    is_unset = name == "max_steps" and value == -1
    if minimum is not None and isinstance(value, int | float) and value < minimum and not is_unset:
        raise UserError(f"{name} must be at least {minimum}, not {value}.")


def raise_all(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(problems))
