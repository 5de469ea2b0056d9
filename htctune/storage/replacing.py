"""The kit deletes or replaces only what it wrote, and only while that is unchanged. All else is set aside."""

import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from htctune.log import log
from htctune.storage.archive import fingerprint
from htctune.storage.claim import sync

REPLACED = Path("results", ".replaced")
WRITTEN_FILE = ".written.jsonl"


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a draft to write to, which then becomes `path`. So that appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    except OSError as error:
        if error.filename in (None, str(draft)):  # a failed write does not say where
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with drafting(path) as draft:
        draft.write_text(text, encoding="utf-8")


class Replacer:
    """Replaces files on behalf of one run, study or prediction. What it sets aside shares one new folder."""

    def __init__(self, folder: Path, replaced: Path = REPLACED) -> None:
        self.folder, self.replaced = folder.absolute(), replaced.absolute()
        self._aside: Path | None = None

    def aside(self) -> Path:
        if self._aside is None:
            self.replaced.mkdir(parents=True, exist_ok=True)
            prefix = f"{self.folder.name}-{time.strftime('%Y%m%d')}-"
            self._aside = Path(tempfile.mkdtemp(prefix=prefix, dir=self.replaced))
            self._aside.chmod(self.replaced.stat().st_mode)  # mkdtemp makes it private
        return self._aside

    def make_room(self, path: Path, *harmless: str | None) -> None:
        """Sets the file aside, unless its checksum is one of those whose loss is harmless."""
        if not path.exists() or (path.is_file() and fingerprint([path]) in harmless):
            return
        name = path.absolute().relative_to(self.folder) if path.absolute().is_relative_to(self.folder) else path.name
        (kept := self.aside() / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, kept)
        log.warning(f"{os.path.relpath(path)} is not as htctune wrote it, so it has moved to {os.path.relpath(kept)}.")

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Gives a draft as `drafting` does, and sets the old file aside if the user has edited it.

        WRITTEN_FILE tells what was written last.
        """
        name = os.path.relpath(path, self.folder)
        with drafting(path) as draft:
            yield draft
            checksum = fingerprint([draft])
            self.make_room(path, self._written.get(name), checksum)
        if self._written.get(name) != checksum:
            self._written[name] = checksum
            # Without the note, the file would only be set aside needlessly.
            with suppress(OSError), (self.folder / WRITTEN_FILE).open("a") as notes:
                notes.write(json.dumps({name: checksum}) + "\n")

    @cached_property
    def _written(self) -> dict[str, str]:
        written: dict[str, str] = {}
        with suppress(OSError):
            for line in (self.folder / WRITTEN_FILE).read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a full disk may have cut it short
                    written |= json.loads(line)
        return written
