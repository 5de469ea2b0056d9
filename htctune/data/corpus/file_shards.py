"""A shard whose rows are files. It is one archive, since a pool copes badly with thousands of small files."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from htctune.errors import UserError
from htctune.storage.archive import Damaged, Writer, extract_archive, write_archive
from htctune.storage.store import SHARDS

ENDING, LIST = "files.tar", "rows.json"


def is_file_shard(path: Path) -> bool:
    return path.parent.name == SHARDS and path.name.endswith(f".{ENDING}")


def write_file_shard(archive: Path, files: Iterable[tuple[Path, str]]) -> None:
    """`files` has each one's path, and its name for the output."""
    rows = [(str(path), name) for path, name in files]
    members: dict[str, Path | Writer] = {LIST: lambda file: file.write(json.dumps(rows).encode())}
    with archive.open("wb") as output:
        write_archive(members | {_member(path): Path(path) for path, _ in rows}, output)


def unpacked(archive: Path, scratch: Path) -> Iterator[tuple[str, str, Path]]:
    """Yields each file's original path, its name for the output, and where it is now."""
    if not (folder := scratch / archive.name).exists():
        try:
            extract_archive(archive, folder)
        except Damaged as error:
            raise UserError(f"Cannot read {archive}: {error}. Give the same `htctune map` again.") from None
    for path, name in json.loads((folder / LIST).read_bytes()):
        yield path, name, folder / _member(path)


def _member(path: str) -> str:
    """Keeps the folders' names, in which a function may look for a speaker or a year."""
    return "/".join(["files", *(part for part in Path(path).parts if part not in ("/", ".."))])
