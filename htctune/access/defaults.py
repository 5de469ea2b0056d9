"""The few defaults of train.sub that the command has to know too. A test compares the staging of the two.

For the kit's own pools it does not ask HTCondor: `--local` and a check on a laptop work without HTCondor's bindings.
"""

import os
from pathlib import Path

from htctune.access import condor

BUILT_IN_POOLS = ("chtc", "ospool", "local")


def pool(macros: dict[str, str]) -> str:
    return macros.get("pool") or os.environ.get("HTCTUNE_POOL") or "chtc"


def completed(typed: dict[str, str]) -> dict[str, str]:
    """The macros, with the pool, and the software and staging folder that the pool's file chooses."""
    macros = typed | {"pool": pool(typed)}
    if macros["pool"] == "local" and os.environ.get("HTCTUNE_PYTHON"):
        macros.setdefault("python", os.environ["HTCTUNE_PYTHON"])
    if macros["pool"] not in BUILT_IN_POOLS and Path("submit", f"{macros['pool']}.sub").is_file():
        macros |= condor.macros_of_pool(macros, ["python", "image", "staging"])
    if "image" in typed:
        macros.pop("python", None)
    elif "python" in macros:
        macros.pop("image", None)
    return macros


def staging(macros: dict[str, str]) -> str:
    if macros["pool"] == "ospool":
        return ""
    usual = os.environ.get("STAGING", "")
    may_leave_chtc = "true" in (macros.get("want_ospool"), macros.get("want_campus_pools"))
    has_usual = macros["pool"] == "chtc" and Path(usual).is_dir() and not may_leave_chtc
    return macros.get("staging", usual if has_usual else "")
