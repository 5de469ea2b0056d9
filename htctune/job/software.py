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
from htctune.version import VERSION

LIBRARIES = ("torch", "transformers", "accelerate", "datasets", "peft", "tokenizers")
PACKAGE = Path(__file__).parent.parent
NOT_IN_A_JOB = {"cli", "selftest", "kit"}


@cache
def script_checksum() -> str:
    return checksum_of(script) if (script := Path(sys.argv[0])).is_file() else ""


def checksum_of(script: Path) -> str:
    """Returns the checksum of the script and of the helper modules that it imports."""
    return fingerprint(code_files(script))


@cache
def versions() -> dict[str, str]:
    """Returns the versions of the kit and its libraries."""
    found = {"htctune": version_of(PACKAGE)}
    for library in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found


def version_of(package: Path) -> str:
    """Gives the kit's version with a checksum of that copy of it, since people change theirs."""
    modules = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in NOT_IN_A_JOB]
    return f"{VERSION} ({fingerprint(sorted(modules))})"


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
