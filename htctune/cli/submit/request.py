"""What the user asks for: a run's name, train.sub's macros, and flags, in the words that they know already."""

import random
import shlex
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from htctune.cli.places import kit_file
from htctune.cli.pool import defaults
from htctune.cli.pool.submit_lines import submit_line
from htctune.cli.runs.views import inventory_of
from htctune.cli.submit.declaration import Kind, kind_of
from htctune.errors import UserError
from htctune.job.named_files import can_travel, declared_flags, named_paths
from htctune.settings import Settings
from htctune.settings.flags import (
    OWN_FIELDS,
    as_flags,
    declared_in,
    make_settings,
    read_values,
    run_name,
    without_flags,
)
from htctune.settings.mapping import MapSettings, read_map_settings
from htctune.settings.prediction import FIELDS, PredictionSettings, make_prediction_settings
from htctune.settings.values import convert
from htctune.storage.inventory import Inventory
from htctune.storage.store import Store, run_folder
from htctune.tasks import TASKS

MACROS = ["run", "recipe", "args", "script", "pool", "staging", "image", "python", "secrets", "wandb", "inputs"]
MACROS += ["gpus", "gpu_memory", "cpus", "memory", "disk", "length", "model_to", "selftest", "sends_data"]
MACROS += ["time_limit", "variables", "sends_packages", "image_python"]
APPEND = ("-append", "--append")
ADJECTIVES = "amber brisk calm eager fond glad hardy jolly keen lucky merry nimble proud quiet rosy sunny".split()
ANIMALS = "badger crane eagle ferret gecko heron ibis koala lynx marten newt otter puffin robin seal wren".split()


@dataclass
class Request:
    run: str
    macros: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # train.py's settings, as typed
    script_flags: list[str] = field(default_factory=list)  # those of a script that reads its own

    @property
    def pool(self) -> str:
        return self.macros["pool"]

    @property
    def script(self) -> Path:
        return kit_file("train.py") if self.is_set("selftest") else Path(self.macros.get("script", "train.py"))

    @property
    def kind(self) -> Kind:
        """Tells which flags the script takes. Outside a kit, those of train.py can still be checked."""
        return kind_of(self.script) if "script" in self.macros or self.script.exists() else "training"

    @property
    def uses_settings(self) -> bool:
        """Tells whether the job is train.py, or a copy that takes the same settings."""
        return not self.script_flags and self.kind == "training"

    @property
    def predicts(self) -> bool:
        """Tells whether the job is predict.py, or a copy that takes the same settings."""
        return self.kind == "prediction"

    @property
    def maps(self) -> bool:
        return self.kind == "map"

    @property
    def is_split(self) -> bool:
        """Tells whether `htctune predict` or `htctune map` sees to the input."""
        return (self.predicts or self.maps) and self.macros.get("sends_data") == "false"

    @property
    def takes_a_recipe(self) -> bool:
        return self.uses_settings or self.predicts

    @property
    def test(self) -> str | None:
        """The file or the split that the kit is to score the model on."""
        test = self.values.get("test_file") or self.values.get("test_split")
        return test if test and self.uses_settings else None

    @property
    def staging(self) -> str:
        return defaults.staging(self.macros)

    @property
    def inputs(self) -> list[str]:
        return [name.strip() for name in self.macros.get("inputs", "").split(",") if name.strip()]

    @property
    def sent(self) -> list[str]:
        """The user's files and folders that travel with the job."""
        return [*["data"] * (self.macros.get("sends_data") != "false"), *self.inputs, *self.named_inputs]

    @cached_property
    def named_paths(self) -> list[Path]:
        """The files and folders that a script with its own flags names."""
        flags = without_flags(self.script_flags, ["input_file"] * self.is_split)
        return [] if self.takes_a_recipe else named_paths(self.script, flags)

    @cached_property
    def named_inputs(self) -> list[str]:
        """Those of them that are sent for that reason alone."""
        paths = list(filter(can_travel, self.named_paths))
        sent = [*["data"] * (self.macros.get("sends_data") != "false"), *self.inputs]
        return [str(path) for path in paths if not ({*path.parents} & {*paths} or any(map(path.is_relative_to, sent)))]

    def __post_init__(self) -> None:
        # However W&B is asked for, its key has to travel.
        if self.is_on("use_wandb") or ("-w" in self.script_flags and "-w" not in declared_flags(self.script)):
            self.macros["wandb"] = "true"

    def with_values(self, run: str, values: dict[str, Any]) -> "Request":
        """Makes another run with these macros.

        A script that reads its own flags gets the values after those that it has.
        """
        flags = [] if self.uses_settings else [*self.script_flags, *as_flags(values)]
        return Request(run, self.macros, values, flags)

    @property
    def sends_model_to_url(self) -> bool:
        return self.macros.get("model_to", "home") != "home"

    def is_set(self, macro: str) -> bool:
        return self.macros.get(macro, "").lower() == "true"

    def is_on(self, switch: str) -> bool:
        value = self.values.get(switch)
        return f"--{switch}" in self.script_flags or (value is not None and convert(switch, value, bool))

    def inventory(self) -> Inventory:
        return inventory_of(self.run, self.staging)

    def settings(self) -> Settings:
        return make_settings(self.run, self.values, TASKS)

    def prediction_settings(self) -> PredictionSettings:
        return make_prediction_settings(self.run, self.values)

    def map_settings(self) -> tuple[MapSettings, list[str]]:
        """Returns the settings of `job.map`, and the flags that are the script's own."""
        return read_map_settings(self.run, self.script_flags, declared_flags(self.script))

    def store(self) -> Store:
        return Store(run_folder(self.run, self.staging))

    def is_finished(self) -> bool:
        """Tells whether the run has finished, and its results have come home."""
        record = Store(run_folder(self.run)).read_record()
        return record is not None and record.state == "finished"


def parse_request(words: list[str]) -> Request:
    """Reads `[RUN] [name=value ...] [flags]`."""
    return make_request(*read_words(words))


def read_words(words: list[str], pool: str | None = None) -> tuple[str | None, dict[str, str], list[str]]:
    """Returns the run's name, the macros and the flags. recipe= and args= become flags."""
    macros, flags = split_macros(words, pool)
    run = flags.pop(0) if flags and not flags[0].startswith("-") else macros.get("run")
    macros.pop("run", None)
    if recipe := macros.pop("recipe", None):
        flags = ["--config", recipe, *flags]
    try:
        flags += shlex.split(macros.pop("args", ""))
    except ValueError as error:
        raise UserError(f"args=: {error}.") from None
    return run_name([run]) if run else None, macros, flags


def make_request(run: str | None, macros: dict[str, str], flags: list[str]) -> Request:
    run, macros = run or _memorable_name(), defaults.completed(macros)
    if not Request(run, macros).takes_a_recipe:
        return Request(run, macros, script_flags=flags)
    return Request(run, macros, read_values(flags))


def split_macros(words: list[str], pool: str | None = None) -> tuple[dict[str, str], list[str]]:
    declared = OWN_FIELDS | declared_in(MapSettings) | FIELDS
    switches = {"-w", *(f"--{name}" for name, setting in declared.items() if setting.type in (bool, bool | None))}
    macros: dict[str, str] = {}
    rest = []
    pool = defaults.pool({"pool": pool or ""} | dict(word.split("=", 1) for word in words if word.startswith("pool=")))
    for previous, word in zip(["", *words], words, strict=False):
        name, is_pair, value = word.partition("=")
        is_a_flags_value = previous.startswith("--") and "=" not in previous and previous not in switches
        if previous in APPEND:
            macros.update([submit_line(name.strip(), value.strip(), MACROS, pool, is_meant=True)])
        elif word in APPEND:
            continue
        elif not is_pair or word.startswith("-") or is_a_flags_value:
            rest.append(word)
        elif name in MACROS:
            macros[name] = value
        else:
            macros.update([submit_line(name, value, MACROS, pool)])
    for name in macros.keys() & {"selftest", "sends_data", "sends_packages", "want_ospool", "want_campus_pools"}:
        macros[name] = str(convert(name, macros[name], bool)).lower()  # HTCondor and the command must read it alike
    return macros, rest


def _memorable_name() -> str:
    while True:
        name = f"{random.choice(ADJECTIVES)}-{random.choice(ANIMALS)}-{random.randrange(10, 100)}"
        if not run_folder(name).exists() and not Path("logs", f"{name}.log").exists():
            return name
