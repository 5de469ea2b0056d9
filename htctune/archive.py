"""A folder as one verified file: a plain tar, followed by a line with the checksum of every byte before it.

`tar` ignores the last line, so an archive can be opened by hand.
"""

import io
import shutil
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import xxhash

BLOCK = 4 << 20
TRAILER = "htctune xxh128 {}\n"
TRAILER_BYTES = len(TRAILER.format(xxhash.xxh128().hexdigest()))


class Damaged(Exception):
    """The archive is not as it was written."""


class _Checksummed:
    """Checksums bytes on their way to a file, so that they are read only once."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.checksum, self.tell = file, xxhash.xxh128(), file.tell

    def write(self, data: bytes) -> int:
        self.checksum.update(data)
        return self.file.write(data)


def files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def write_archive(files: dict[str, Path], output: IO[bytes]) -> str:
    """Write the files under the given names, and return the checksum. It depends on their content alone."""
    stream: Any = _Checksummed(output)
    with tarfile.TarFile(mode="w", fileobj=stream, copybufsize=BLOCK) as tar:
        for name, path in files.items():
            member = tarfile.TarInfo(name)
            member.size = path.stat().st_size
            with path.open("rb") as content:
                tar.addfile(member, content)
    checksum: str = stream.checksum.hexdigest()
    output.write(TRAILER.format(checksum).encode())
    return checksum


def extract_archive(archive: Path, folder: Path) -> None:
    """Verify the archive, then write its files into the folder and nowhere else."""
    with archive.open("rb") as file:
        _verify(file)
        file.seek(0)
        with tarfile.TarFile(fileobj=file) as tar:
            for member in tar:
                target = folder / member.name
                content = tar.extractfile(member) if member.isreg() else None
                if content is None or not target.resolve().is_relative_to(folder.resolve()):
                    raise Damaged(f"{member.name} is not a plain file inside the archive")
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as output:
                    shutil.copyfileobj(content, output, BLOCK)


def peek(archive: Path, name: str) -> bytes:
    """One small file, at once and unverified. Empty if it cannot be had."""
    try:
        with tarfile.TarFile(archive) as tar:
            content = tar.extractfile(name)
            return content.read() if content else b""
    except (OSError, KeyError, tarfile.TarError):
        return b""


def fingerprint(paths: Iterable[Path]) -> str:
    """Identifies files by content, so that they may be moved or renamed."""
    checksum = xxhash.xxh128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                checksum.update(block)
    return "content " + checksum.hexdigest()[:16]


def _verify(file: IO[bytes]) -> None:
    left = file.seek(0, io.SEEK_END) - TRAILER_BYTES
    file.seek(0)
    checksum = xxhash.xxh128()
    while left > 0 and (block := file.read(min(BLOCK, left))):
        checksum.update(block)
        left -= len(block)
    if file.read() != TRAILER.format(checksum.hexdigest()).encode():
        raise Damaged("it is cut short or its checksum does not match")
