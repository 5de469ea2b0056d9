"""Lets only the newest job of a run write to the run's folders, without file locks.

A job makes a private `.writer-*` folder in each, and changes things only by renaming them out of or into it.
A newer job takes that folder away, and from then on every rename of the older one fails. Nothing waits
for a dead job, and its half-written files go with its folder.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from htctune.errors import UserError


class Superseded(UserError):
    def __init__(self) -> None:
        super().__init__(
            "A newer job has taken over this run, so this one has stepped aside. "
            "Nothing is lost. Remove this job with condor_rm."
        )


class Claim:
    def __init__(self, *folders: Path) -> None:
        self.folders = list(dict.fromkeys(folders))
        turns = [int(path.name.split("-")[1]) for folder in folders for path in folder.glob(".writer-*")]
        self.name = f".writer-{max(turns, default=0) + 1:06}-{uuid.uuid4().hex[:8]}"
        for folder in self.folders:
            self.take(folder)

    def take(self, folder: Path) -> None:
        self.private(folder).mkdir(parents=True)
        for other in folder.glob(".writer-*"):
            if other.name > self.name:  # two jobs began at the same moment, and the other one wins
                self.release()
                raise Superseded
            if other.name < self.name:
                self.remove(other)

    def private(self, folder: Path) -> Path:
        return folder / self.name

    def is_lost(self) -> bool:
        try:
            self.private(self.folders[0]).stat()
        except FileNotFoundError:
            return os.path.isdir(self.folders[0])  # noqa: PTH112 (never raises)
        except OSError:
            pass  # an outage, not a takeover
        return False

    @contextmanager
    def replacing(self, path: Path) -> Iterator[IO[bytes]]:
        """Gives `path` new content, wholly or not at all."""
        draft = self.private(path.parent) / f"{path.name}.part"
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            sync(path.parent)
        finally:
            with suppress(OSError):
                draft.unlink()

    def remove(self, path: Path) -> None:
        doomed = self.private(path.parent) / f"{path.name}.old"
        try:
            path.replace(doomed)
        except FileNotFoundError:
            return
        if doomed.is_dir():
            shutil.rmtree(doomed, ignore_errors=True)
        else:
            doomed.unlink(missing_ok=True)

    def release(self) -> None:
        for folder in self.folders:
            shutil.rmtree(self.private(folder), ignore_errors=True)


def sync(path: Path) -> None:
    """Makes a file, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
