"""Which code a start runs: the script, the libraries and the git commit."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from htctune.job.user_modules import code_files
from htctune.storage.archive import fingerprint
from htctune.storage.record import Start

LIBRARIES = ("torch", "transformers", "accelerate", "datasets", "peft", "tokenizers")
PACKAGE = Path(__file__).parent.parent
NOT_IN_A_JOB = {"cli", "selftest", "kit"}


@cache
def script_checksum() -> str:
    """Returns the checksum of the script and of the helper modules that it imports."""
    script = Path(sys.argv[0])
    return fingerprint(code_files(script)) if script.is_file() else ""


@cache
def versions() -> dict[str, str]:
    """Returns the versions of the kit and its libraries.

    The kit is known by its content, since people change their copy of it.
    """
    modules = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in NOT_IN_A_JOB]
    found = {"htctune": fingerprint(sorted(modules))}
    for library in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found


def commit() -> str | None:
    if (given := os.environ.get("HTCTUNE_COMMIT")) or not shutil.which("git"):
        return given or None
    found = subprocess.run(["git", "rev-parse", "--verify", "-q", "HEAD"], capture_output=True, text=True)
    return found.stdout.strip() or None


def changes(before: Start, now: Start) -> str:
    found = [f"{Path(sys.argv[0]).name} has changed"] if before.script not in ("", now.script) else []
    for name, version in before.versions.items():
        if now.versions.get(name) != version:
            found.append(f"{name} went from {version} to {now.versions.get(name, 'absent')}")
    return ", and ".join(found)
