"""Lets one command at a time change this folder's runs, so that two cannot mix their work."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

LOCK_FILE = Path(".htctune.lock")


@contextmanager
def alone(is_needed: bool = True) -> Iterator[None]:
    """Holds this folder's lock inside the block.

    The system lifts the lock when the process ends, however it ends. A folder that is no kit has no runs to mix.
    """
    if not (is_needed and (Path("results").is_dir() or Path("train.sub").is_file())):
        yield
        return
    lock = FileLock(LOCK_FILE.absolute(), is_singleton=True)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        print("Another htctune command is at work in this folder. Waiting for it to end.", file=sys.stderr, flush=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
