"""A folder as one verified file: a plain tar, followed by a line with the checksum of every byte before it.

`tar` ignores the last line, so an archive can be opened by hand.
"""

import io
import os
import shutil
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import xxhash

BLOCK = 1 << 20
CACHED_BYTES = 16 << 20
TRAILER = "htctune xxh128 {}\n"
TRAILER_BYTES = len(TRAILER.format(xxhash.xxh128().hexdigest()))
DATE_IN_HEADER, NO_DATE = slice(136, 147), b"0" * 11

# Writes a member straight from memory. It is called twice, since tar needs the size first.
Writer = Callable[[Any], object]


class Damaged(Exception):
    """The archive is not as it was written."""


def files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def is_clutter(name: str) -> bool:
    """Tells the files that an operating system or an editor leaves in a folder."""
    return name.startswith((".", "~$")) or name.endswith("~") or name in ("Thumbs.db", "desktop.ini", "__MACOSX")


def documents_in(folder: Path) -> Iterator[Path]:
    """Yields a folder's files in a fixed order. Unlike `files_in`, it holds only one subfolder's names at a time."""
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 (a Path takes several times the memory)
        if not is_clutter(name):
            yield from documents_in(path) if (path := folder / name).is_dir() else [path]


def write_archive(files: Mapping[str, Path | Writer], output: IO[bytes]) -> str:
    """Writes the files under the given names, and returns the checksum. It depends on their content alone."""
    stream = _Checksummed(output)
    for name, source in files.items():
        member = tarfile.TarInfo(name)
        member.size = source.stat().st_size if isinstance(source, Path) else _size_of(source)
        stream.write(member.tobuf())
        end = stream.passed + member.size
        if isinstance(source, Path):
            with source.open("rb") as content:
                shutil.copyfileobj(content, stream, BLOCK)
        else:
            source(stream)
        if stream.passed != end:
            raise OSError(None, f"{name} changed while it was being archived")
        stream.write(bytes(-end % tarfile.BLOCKSIZE))
    stream.write(bytes(2 * tarfile.BLOCKSIZE))  # how a tar ends
    stream.write(bytes(-stream.passed % tarfile.RECORDSIZE))
    output.write(stream.trailer())
    return stream.checksum.hexdigest()


def extract_archive(archive: Path, folder: Path) -> None:
    """Makes the folder from the archive, which is read only once. If that proves damaged, no folder is left."""
    with archive.open("rb") as file:
        stream = _Checksummed(file, end=os.fstat(file.fileno()).st_size - TRAILER_BYTES)
        folder.mkdir(parents=True)
        with suppress(tarfile.TarError, ValueError):
            _unpack(stream, folder)
            stream.seek(stream.end)
            if file.read() == stream.trailer():
                return
    shutil.rmtree(folder)
    raise Damaged("it is cut short, or was changed after it was written")


def is_sound(archive: Path) -> bool:
    """Tells whether the archive matches its checksum, which takes reading all of it."""
    with archive.open("rb") as file:
        stream = _Checksummed(file, end=os.fstat(file.fileno()).st_size - TRAILER_BYTES)
        stream.seek(stream.end)
        return file.read() == stream.trailer()


def is_ours(archive: Path) -> bool:
    """Tells whether `write_archive` made the file, even if it was damaged since: it has our last line, or no date.

    A power cut can also leave a file empty, or full of zeros.
    """
    try:
        with archive.open("rb") as file:
            header = file.read(tarfile.BLOCKSIZE)
            file.seek(max(archive.stat().st_size - TRAILER_BYTES, 0))
            return not any(header) or header[DATE_IN_HEADER] == NO_DATE or file.read().startswith(b"htctune ")
    except IsADirectoryError:
        return False
    except OSError:
        return True  # so that whoever reads it reports the fault


def peek(archive: Path, name: str) -> bytes:
    """Reads one small file from the archive, quickly and unverified. It is empty if it cannot be read."""
    try:
        with tarfile.TarFile(archive) as tar:
            content = tar.extractfile(name)
            return content.read() if content else b""
    except (OSError, KeyError, tarfile.TarError):
        return b""


def peek_folder(archive: Path, folder: str) -> dict[str, bytes]:
    """Reads the small files of one folder in the archive, unverified, by their names in that folder."""
    try:
        with tarfile.TarFile(archive) as tar:
            names = [name for name in tar.getnames() if name.startswith(f"{folder}/")]
    except (OSError, tarfile.TarError):
        return {}
    return {name.removeprefix(f"{folder}/"): peek(archive, name) for name in names}


def checksum_of(archive: Path) -> str:
    """Returns a hash of the archive's last line, which states its checksum. It is quick, and verifies nothing."""
    with archive.open("rb") as file:
        file.seek(max(archive.stat().st_size - TRAILER_BYTES, 0))
        return xxhash.xxh64_hexdigest(file.read())


def fingerprint(paths: Iterable[Path]) -> str:
    """Identifies files by content, so that they may be moved or renamed. In a folder, the names count too."""
    checksum = xxhash.xxh128()
    for path in paths:
        if path.is_dir():
            for each in documents_in(path):
                checksum.update(os.fsencode(each.relative_to(path)) + fingerprint([each]).encode())
            continue
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                checksum.update(block)
    return "content " + checksum.hexdigest()[:16]


def checksums_of(files: Mapping[str, Path]) -> dict[str, str]:
    return {name: fingerprint([path]) for name, path in files.items()}


def _unpack(stream: Any, folder: Path) -> None:
    with tarfile.TarFile(fileobj=stream) as tar:
        for member in tar:
            target = folder / member.name
            content = tar.extractfile(member) if member.isreg() else None
            if content is None or not target.resolve().is_relative_to(folder.resolve()):
                raise tarfile.ExtractError(f"{member.name} is not a plain file inside the archive")
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as output:
                shutil.copyfileobj(content, output, BLOCK)


def _size_of(write: Writer) -> int:
    write(counter := _Counter())
    return counter.passed


class _Counter(io.RawIOBase):
    passed = 0

    def write(self, data: Any) -> int:
        self.passed += len(data)
        return len(data)


class _Checksummed(io.RawIOBase):
    """Checksums bytes on their way to or from a file."""

    def __init__(self, file: IO[bytes], end: int = 0) -> None:
        self.file, self.end, self.checksum = file, end, xxhash.xxh128()
        self.passed = self.released = 0

    def write(self, data: Any) -> int:
        self.file.write(data)
        self._note(data)
        return len(data)

    def read(self, size: int = BLOCK) -> bytes:
        data = self.file.read(max(0, min(size, self.end - self.passed)))
        self._note(data)
        return data

    def seek(self, position: int, _: int = os.SEEK_SET) -> int:
        """Seeks only forward, and by reading, so that no byte escapes the checksum."""
        while self.read(min(BLOCK, position - self.passed)):
            pass
        return self.passed

    def tell(self) -> int:
        return self.passed

    def trailer(self) -> bytes:
        return TRAILER.format(self.checksum.hexdigest()).encode()

    def _note(self, data: bytes) -> None:
        self.checksum.update(data)
        self.passed += len(data)
        if self.passed - self.released >= CACHED_BYTES:
            # Linux now sends these bytes on and reuses their pages, instead of filling the slot's memory with them.
            with suppress(AttributeError, OSError):  # only a hint, and macOS takes none
                os.posix_fadvise(self.file.fileno(), 0, self.passed, os.POSIX_FADV_DONTNEED)
            self.released = self.passed
