"""The settings of a script that calls `job.map`. All other flags are the script's own."""

import difflib
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from htctune.secrets import redact_flags
from htctune.settings.declarations import JobSettings, Settings, setting
from htctune.settings.flags import (
    OWN_FIELDS,
    by_flag,
    declared_in,
    name_of,
    parse_flags,
    raise_all,
    run_name,
    split_job_flags,
    typed_values,
    without_flags,
)
from htctune.settings.mistakes import mistakes_in_tables

OF_THE_FILES = ("encoding", "columns", "separator", "quote")  # which a shard, being JSON or Parquet, does without


def _as_in_training(name: str) -> Any:
    return field(default=OWN_FIELDS[name].default, metadata=OWN_FIELDS[name].metadata)


@dataclass
class MapSettings(JobSettings):
    """What `job.map` understands."""

    input_file: str = setting("", "A table, a folder, or a pattern such as 'clips/*.wav'.", may_change=True)
    whole_files: bool = setting(False, "Take each file as one row, even a table or a .txt file.")
    keep_columns: list[str] | None = setting(None, "The columns to copy to the output. Default: all.", may_change=True)
    output_format: Literal["csv", "jsonl", "parquet"] = setting("csv", "csv, jsonl or parquet.", may_change=True)
    encoding: str = _as_in_training("encoding")
    columns: list[str] | None = _as_in_training("columns")
    separator: str | None = _as_in_training("separator")
    quote: str | None = _as_in_training("quote")

    def for_reading(self) -> Settings:
        return Settings(self.run, **{name: getattr(self, name) for name in OF_THE_FILES})

    def identity(self, own_flags: list[str]) -> dict[str, Any]:
        """Returns all that the flags say about the result, whatever their order."""
        shaping = [name for name, each in declared_in(type(self)).items() if not each.metadata["may_change"]]
        own_flags = without_flags(own_flags, declared_in(type(self)))
        words = [part for word in redact_flags(own_flags) for part in word.split("=", word.startswith("--"))]
        flags = " ".join(word for group in sorted(by_flag(words), key=lambda group: group[0]) for word in group)
        return {name: value for name in shaping if (value := getattr(self, name))} | {"flags": flags}

    def output_name(self) -> str:
        return f"part-0001.{self.output_format}"


def take_map_settings(arguments: list[str], of_script: Collection[str], kind: type[MapSettings]) -> MapSettings:
    """Takes `RUN` and the flags of `job.map` out of sys.argv, and leaves the rest to the user's script."""
    settings, sys.argv[1:] = read_map_settings(run_name(arguments), arguments[1:], of_script, kind)
    return settings


def read_map_settings(
    run: str, flags: list[str], of_script: Collection[str], kind: type[MapSettings] = MapSettings
) -> tuple[MapSettings, list[str]]:
    """Returns the settings, and the script's own flags. Both get a flag that is declared `of_script` too."""
    declared = declared_in(kind)
    taken, rest = split_job_flags(flags, of_script)
    own: list[str] = []
    for group in by_flag(rest):
        name = name_of(group[0]) if group[0].startswith("--") else ""
        taken += group if name in declared else []
        own += group if name not in declared or group[0].partition("=")[0] in of_script else []
    typed, problems = typed_values(parse_flags(taken), declared)
    for flag in {word.partition("=")[0] for word in own if word.startswith("--")} - set(of_script):
        nearest = difflib.get_close_matches(name_of(flag), ["keep_columns", "output_format", "whole_files"], 1, 0.88)
        problems += [f"There is no flag {flag}. Did you mean --{name}?" for name in nearest]
    settings = kind(run, **typed)
    problems += ["job.map needs --input_file, with a pattern in quotes."] * (not settings.input_file)
    problems += ["job.map has no curves for W&B. Leave that flag out."] * settings.use_wandb
    raise_all([*problems, *mistakes_in_tables(settings.for_reading())])
    return settings, own
