"""Makes a run's name enough: the command recalls the macros and settings that the run was submitted with.

The settings are in the run's record. The macros are in logs/RUN.submit, as the words of a condor_submit.
"""

import itertools
import json
import shlex
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from htctune.cli.places import kit_file
from htctune.cli.pool import defaults
from htctune.cli.runs.views import inventory_of, is_set_aside
from htctune.cli.submit.request import APPEND, MACROS, Request, make_request, read_words
from htctune.errors import UserError
from htctune.log import printable
from htctune.secrets import redact
from htctune.settings.arguments import TRAINER_DEFAULTS
from htctune.settings.flags import OWN_FIELDS, name_of, read_values, split_job_flags, without_flags
from htctune.settings.prediction import FIELDS
from htctune.storage.record import Record
from htctune.storage.replacing import write_whole
from htctune.storage.store import run_folder

FOR_ONE_JOB = ("start_over", "pause_at_step", "hold")  # and so never recalled
OF_ANY_POOL = (
    "script",
    "inputs",
    "sends_data",
    "sends_packages",
    "secrets",
    "wandb",
    "gpus",
    "gpu_memory",
    "cpus",
    "memory",
    "disk",
)
# Giving one of a group replaces all that was recalled of it.
ALTERNATIVES = [{"image", "python"}, {"test_file", "test_split"}, {"use_wandb", "wandb"}]
ALTERNATIVES += [{"max_steps", "num_train_epochs"}, {"validation_file", "validation_share"}]
# Whoever names one of these for a run that starts from nothing describes a whole run.
OF_A_WHOLE_RUN = {"task", "model_name_or_path", "train_file", "dataset_name", "input_file"}


def note_of(run: str) -> Path:
    """Returns the path of the note on how the run was submitted. before-queue.sh writes it too."""
    return Path("logs", f"{run}.submit")


def remember(request: Request) -> None:
    of_the_pool = defaults.completed({"pool": request.pool})  # these follow the pool's file, as that may change
    macros = {name: value for name, value in request.macros.items() if name == "pool" or of_the_pool.get(name) != value}
    if request.takes_a_recipe:
        write_whole(recipe := note_of(request.run).with_suffix(".yaml"), yaml.safe_dump(request.values))
        macros["recipe"] = str(recipe)
    else:
        macros["args"] = shlex.join(request.script_flags)
    lines = [
        [f"{name}={value}"] if name in MACROS else [APPEND[0], f"{name}={value}"] for name, value in macros.items()
    ]
    write_whole(note_of(request.run), "".join(f"{shlex.join(line)}\n" for line in lines))


def recall(words: list[str], leave_out: Collection[str] = ()) -> Request:
    """Parses the words as `parse_request` does, and takes what they leave unsaid from the run by that name, if any."""
    name = name_in(words)
    noted_macros, noted_flags = _noted(name) if name else ({}, [])
    run, macros, flags = read_words(words, noted_macros.get("pool"))
    if not run or "selftest" in macros:
        return make_request(run, macros, flags)
    inventory = inventory_of(run, macros.get("staging"), noted_macros.get("staging"))
    record = inventory.record
    if not (record or run_folder(run).exists()):
        return make_request(run, macros, flags)

    earlier = noted_macros or _macros_of(record, macros)
    is_begun_anew = bool(record and noted_macros and is_set_aside(run, record))  # but no job has started since
    if is_begun_anew and "--start_over" not in flags:
        flags = [*flags, "--start_over"]
    if "pool" in macros and macros["pool"] != defaults.pool(earlier):
        earlier = {name: value for name, value in earlier.items() if name in OF_ANY_POOL}
    typed = {*macros, *(name_of(flag) for flag in flags if flag.startswith("-"))}
    replaced = {*FOR_ONE_JOB, *leave_out, *typed}
    replaced |= {name for group in ALTERNATIVES if group & replaced for name in group}
    recalled_macros = {name: value for name, value in earlier.items() if name not in replaced}
    request = make_request(run, recalled_macros | macros, flags)

    recalled: list[str] = []
    if not request.takes_a_recipe:
        if "script" not in macros or (macros["script"] == earlier.get("script") and not split_job_flags(flags)[1]):
            recalled = without_flags(noted_flags, replaced)
            request = make_request(run, recalled_macros | macros, [*recalled, *flags])
    elif "config" not in typed and ((inventory.has_work and "start_over" not in typed) or not typed & OF_A_WHOLE_RUN):
        is_record_current = not noted_macros or (inventory.has_work and not is_begun_anew)
        values = _values_of(run, record if is_record_current else None, noted_flags)
        values = {name: value for name, value in values.items() if name not in replaced}
        request = Request(run, request.macros, values | request.values)
        recalled = [
            f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in values.items()
        ]
    if shown := [*(f"{name}={value}" for name, value in recalled_macros.items()), *recalled]:
        print(printable(redact(f"As before, {run} gets: {shlex.join(shown)}")), file=sys.stderr)
    return request


def name_in(words: list[str]) -> str | None:
    """Finds the run's name among a command's words."""
    leading = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    names = [word for word in leading if "=" not in word] or [word[4:] for word in words if word.startswith("run=")]
    return names[0] if names else None


def as_typed(record: Record) -> dict[str, Any]:
    """Returns the run's settings, as a recipe would give them. A default that has changed since is spelt out."""

    def as_text(value: Any) -> Any:
        if isinstance(value, list):
            return [str(item) for item in value]
        return value if isinstance(value, str) else json.dumps(value)

    settings = record.settings
    if record.is_prediction:
        return {name: as_text(settings[name]) for name in settings.get("given", ()) if name in FIELDS}
    usual = {name: field.default for name, field in OWN_FIELDS.items()} | {"run": settings.get("run")}
    usual |= TRAINER_DEFAULTS
    return {name: as_text(value) for name, value in settings.items() if value not in (None, usual.get(name))}


def _values_of(run: str, record: Record | None, noted_flags: list[str]) -> dict[str, Any]:
    if record is None:
        return read_values(noted_flags)
    values = as_typed(record)
    with suppress(UserError, OSError):  # its recipe may be gone
        if note_of(run).stat().st_mtime > record.updated:  # the last job never started, and so left no record
            fields = FIELDS if record.is_prediction else OWN_FIELDS
            may_change = {name for name, field in fields.items() if field.metadata["may_change"]}
            values |= {name: value for name, value in read_values(noted_flags).items() if name in may_change}
    return values


def _noted(run: str) -> tuple[dict[str, str], list[str]]:
    """Reads the macros and flags from the run's note.

    condor_submit's own options, and the name of its file, are left out.
    """
    try:
        words = shlex.split(note_of(run).read_text(encoding="utf-8"))
        lines = [word.partition("=") for word in words if "=" in word and not word.startswith("-")]
        macros = {name.strip(): value.strip() for name, _, value in lines}
        recipe, arguments = macros.pop("recipe", None), shlex.split(macros.pop("args", ""))
    except FileNotFoundError:
        return {}, []
    except ValueError:
        raise UserError(f"{note_of(run)} is damaged. Delete it, and give the run's macros again.") from None
    macros.pop("run", None)
    script = Path(macros.get("script", ""))
    if script.parts[:1] == (".frozen",) and not script.exists():  # a study's copy, which `clean` has freed
        macros["script"] = str(kit_file(script.name))
    return macros, ["--config", recipe, *arguments] if recipe else arguments


def _macros_of(record: Record | None, typed: dict[str, str]) -> dict[str, str]:
    """Infers the macros of a run without a note, such as one that ./run.sh has trained."""
    if record and "task" not in record.settings and "script" not in typed:
        raise UserError(f"{record.run} was made by a script of your own. Give its script= and flags, as you ran it.")
    return {"script": str(kit_file("predict.py"))} if record and record.is_prediction else {}
