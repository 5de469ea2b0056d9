"""Says whose fault it is when a run's folders cannot be written to."""

import errno
import os
from pathlib import Path

from htctune.errors import NO_ROOM, Failure, MachineError, UserError
from htctune.job.machine import slot


def require_writable(store: Path, staging: str) -> None:
    # A folder that is made here could put checkpoints where an absent mount should be. train.sub has made this one.
    if staging and not os.path.isdir(staging if slot.was_sent_by_train_sub() else Path(staging).parent):  # noqa: PTH112
        raise blame(store, FileNotFoundError(errno.ENOENT, "it does not exist"), store, staging)
    nearest = next(folder for folder in [store, *store.parents] if os.access(folder, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        cause = PermissionError(errno.EACCES, f"{nearest} is not a folder that this user may change")
        raise blame(store, cause, store, staging)


def blame(path: Path, error: OSError, store: Path, staging: str) -> Failure:
    problem = f"Cannot write checkpoints to {store}: {error.strerror}."
    if kind_of_fault(path, error, staging) is UserError:
        return UserError(f"{problem} Check {'staging= (STAGING_DIR)' if staging else 'this folder'} and its quota.")
    if _is_on_staging(path, staging):
        return MachineError(f"{problem} This machine cannot reach staging. If none can, check staging=.")
    return MachineError(
        f"Cannot write to this machine's disk, in {path}: {error.strerror}. If it is full, give a larger disk=."
    )


def kind_of_fault(path: Path, error: Exception | None, staging: str) -> type[Failure]:
    """Returns UserError or MachineError for a failed write.

    In a slot, only a lack of room on staging is the user's to mend. All else may work on another machine.
    """
    has_no_room = isinstance(error, OSError) and error.errno in NO_ROOM
    if has_no_room:
        return UserError if _is_on_staging(path, staging) else MachineError
    return MachineError if slot.under_htcondor() else UserError


def _is_on_staging(path: Path, staging: str) -> bool:
    return bool(staging) and path.is_relative_to(Path(staging).absolute() / "results")
