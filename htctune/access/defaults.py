"""The few defaults of train.sub that the command has to know too. A test compares the staging of the two.

It cannot ask HTCondor for them: `--local` and a check on a laptop work without HTCondor's bindings.
"""

import os
from pathlib import Path


def completed(macros: dict[str, str]) -> dict[str, str]:
    macros = macros | {"pool": macros.get("pool", os.environ.get("HTCTUNE_POOL", "chtc"))}
    if macros["pool"] == "local" and "image" not in macros and os.environ.get("HTCTUNE_PYTHON"):
        macros.setdefault("python", os.environ["HTCTUNE_PYTHON"])
    return macros


def staging(macros: dict[str, str]) -> str:
    if macros["pool"] == "ospool":
        return ""
    usual = os.environ.get("STAGING", "")
    may_leave_chtc = "true" in (macros.get("want_ospool"), macros.get("want_campus_pools"))
    has_usual = macros["pool"] == "chtc" and Path(usual).is_dir() and not may_leave_chtc
    return macros.get("staging", usual if has_usual else "")


def presubmit_arguments(macros: dict[str, str]) -> list[str]:
    secrets = macros.get("secrets", macros.get("wandb", "false"))
    return [completed(macros)["pool"], secrets, macros.get("run", "demo")]
