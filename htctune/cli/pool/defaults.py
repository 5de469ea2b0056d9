"""The few defaults of train.sub that the command has to know too. A test compares the staging of the two.

For the kit's own pools it does not ask HTCondor: `--local` and a check on a laptop work without HTCondor's bindings.
"""

import os
from pathlib import Path

from htctune.cli.pool import condor
from htctune.errors import UserError

BUILT_IN_POOLS = ("chtc", "ospool", "local")
ACTED_ON = ("python", "image", "staging", "secrets", "wandb", "time_limit")


def pool(macros: dict[str, str]) -> str:
    return macros.get("pool") or os.environ.get("HTCTUNE_POOL") or "chtc"


def completed(typed: dict[str, str]) -> dict[str, str]:
    """Adds to the typed macros the pool, and the values that the pool's file gives those that the command acts on."""
    macros = typed | {"pool": pool(typed)}
    if macros["pool"] == "local" and os.environ.get("HTCTUNE_PYTHON"):
        macros.setdefault("python", os.environ["HTCTUNE_PYTHON"])
    if macros["pool"] not in BUILT_IN_POOLS and (file := Path("submit", f"{macros['pool']}.sub")).is_file():
        chosen = condor.macros_of_pool(macros, [*typed, *ACTED_ON])
        defaults = condor.macros_of_pool({"pool": macros["pool"]}, list(typed))
        for name in typed:  # the file has its way if it gives the same value with and without the typed one
            if name in defaults and defaults[name] == chosen.get(name) != typed[name]:
                raise UserError(f"{file} would overwrite {name}=. Use 'if ! defined' there, as submit/other.sub does.")
        macros = {name: chosen[name] for name in ACTED_ON if name in chosen} | macros
    if macros.get("image"):
        macros.pop("python", None)
    return macros


def staging(macros: dict[str, str]) -> str:
    if macros["pool"] == "ospool":
        return ""
    usual = os.environ.get("STAGING", "")
    may_leave_chtc = "true" in (macros.get("want_ospool"), macros.get("want_campus_pools"))
    has_usual = macros["pool"] == "chtc" and Path(usual).is_dir() and not may_leave_chtc
    return macros.get("staging", usual if has_usual else "")
