"""Ties the runs of a sweep to the user's files, which each job gets as they are when it starts."""

import glob
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from htctune.cli.submit.request import Request
from htctune.data.sources import Pin
from htctune.models.source import model_files
from htctune.storage.archive import files_in, fingerprint

OF_SETTINGS = ("model_name_or_path", "train_file", "validation_file", "dataset_name")


def inputs_of(request: Request) -> list[str]:
    """Lists the files, folders and patterns that shape the run.

    If a script's flags name none, that is all that is sent.
    """
    if request.uses_settings:
        return [name for key in OF_SETTINGS if isinstance(name := request.values.get(key), str) and files_of(name)]
    words = [word.rpartition("=")[2] for word in request.script_flags]
    places = [*request.sent, *filter(None, [request.staging])]  # and so no output_dir
    named = [word for word in words if any(map(Path(word).is_relative_to, places)) and files_of(word)]
    return named or [str(path) for item in request.sent for path in files_of(item)]


def cached_fingerprint() -> Pin:
    """Returns a `fingerprint` that reads the same files only once, since most runs of a sweep share theirs."""
    cached = cache(fingerprint)
    return lambda paths: cached(tuple(paths))


def checksums_now(names: Iterable[str], pin: Pin) -> dict[str, str]:
    return {name: pin(files_of(name)) for name in names}


def files_of(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if not name or path.is_file():
        return [path] if name else []
    if path.is_dir():  # a model card may be edited
        files = model_files(path) if (path / "config.json").is_file() else files_in(path).values()
        return [file for file in files if not file.name.startswith(".") and "__pycache__" not in file.parts]
    matches = glob.glob(name, recursive=True)  # noqa: PTH207 (Path.glob refuses absolute patterns)
    return sorted(filter(Path.is_file, map(Path, matches)))
