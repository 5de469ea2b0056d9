"""Says whose fault it is when a run's folders cannot be written to."""

import os
from pathlib import Path

from htctune.errors import Failure, MachineError, UserError


def require_writable(store: Path, staging: str) -> None:
    # Creating more than the last folder could put checkpoints where an absent mount should be.
    if staging and not os.path.isdir(Path(staging).parent):  # noqa: PTH112 (never raises)
        raise _unwritable(store, staging, "it does not exist")
    nearest = next(folder for folder in [store, *store.parents] if os.access(folder, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise _unwritable(store, staging, f"{nearest} is not a folder that this user may change")


def blame(path: Path, error: OSError, store: Path, staging: str) -> Failure:
    """Staging is the user's to mend. A slot's own disk is the machine's fault."""
    if staging and path.is_relative_to(Path(staging).absolute() / "results"):
        return _unwritable(store, staging, error.strerror)
    return MachineError(
        f"Cannot write to this machine's disk, in {path}: {error.strerror}. If it is full, give a larger disk=."
    )


def _unwritable(store: Path, staging: str, cause: str | None) -> UserError:
    fix = "Check staging= (STAGING_DIR) and its quota." if staging else "Check this folder and its quota."
    return UserError(f"Cannot write checkpoints to {store}: {cause}. {fix}")
