"""Opens a file that may be compressed."""

import bz2
import gzip
import lzma
import sys
import zipfile
from pathlib import Path
from typing import Any

from htctune.errors import UserError
from htctune.storage.archive import is_clutter


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return archive.open(_only_member(path))


def _open_zstd(path: Path) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    # The dumps of Reddit and the like are written with the largest window.
    return zstd.open(path, options={zstd.DecompressionParameter.window_log_max: 31})


OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd, ".zip": _open_zip}


def open_file(path: Path) -> Any:
    opener = OPENERS.get(path.suffix.lower())
    return opener(path) if opener else path.open("rb")


def ending_of(path: Path) -> str:
    """Returns the ending of the file's name, or that of the file which it holds."""
    ending = path.suffix.lower()
    return Path(_only_member(path) if ending == ".zip" else path.stem).suffix.lower() if ending in OPENERS else ending


def _only_member(path: Path) -> str:
    if not zipfile.is_zipfile(path):
        raise UserError(f"Cannot read {path}. Is it whole, and of the kind its name says?")
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not (name.endswith("/") or is_clutter(Path(name).name))]
    if len(names) != 1:
        raise UserError(f"{path} holds {len(names):,} files. Unpack it, and name the file or the folder that you mean.")
    return names[0]
