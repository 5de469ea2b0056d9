"""Keeps a copy of each start's log, since HTCondor loses the output of a start that fails or is killed."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from htctune.log import log_copy
from htctune.storage.store import LOGS, earlier_log


def keep_for(results: Path) -> None:
    """Starts copying the log to a file.

    In a slot, each start has a file of its own, so that no transfer can put an older one over a newer one.
    """
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.getpid()}.txt"
    in_a_slot = os.environ.get("_CONDOR_SCRATCH_DIR")
    log_copy.keep_in(results / LOGS / name if in_a_slot else earlier_log(results.name).absolute())


def add_to_checkpoint(results: Path, checkpoint: Path) -> None:
    with suppress(OSError):  # no reason to lose the checkpoint
        shutil.copytree(results / LOGS, checkpoint / LOGS, dirs_exist_ok=True)


def restore(checkpoint: Path, results: Path) -> None:
    for saved in (checkpoint / LOGS).glob("*.txt"):
        present = results / LOGS / saved.name
        with suppress(OSError):
            if not present.exists() or present.stat().st_size < saved.stat().st_size:
                present.parent.mkdir(exist_ok=True)
                shutil.copyfile(saved, present)
