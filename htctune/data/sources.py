"""Finds a run's data, on disk, in a pack or on the Hub, and pins it: records what identifies its content."""

import glob
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from htctune.data.hub import downloading
from htctune.data.packs import Pack
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.storage.archive import files_in, fingerprint

PINS = ("model", "train data", "validation data", "data set")  # their names in a run's identity
BUNDLED_SAMPLES = [
    f"data/{name}" for name in "sample.csv chat.jsonl requests.csv minutes.csv names.conll notices.csv".split()
]

Pin = Callable[[Iterable[Path]], str]  # identifies files by their content


@dataclass
class DataSource:
    files: dict[str, list[Path]] = field(default_factory=dict)  # by "train" and "validation"
    dataset_revision: str | None = None
    packed_dataset: Path | None = None
    pins: dict[str, str] = field(default_factory=dict)
    # Apart from the others, since a run is not tied to what it is tested on.
    test_files: list[Path] = field(default_factory=list)
    test_pin: str | None = None


def find_data(
    settings: Settings, pinned: dict[str, Any], pack: Pack | None = None, pin: Pin = fingerprint
) -> DataSource:
    source = DataSource()
    for role, pattern in (("train", settings.train_file), ("validation", settings.validation_file)):
        if pattern:
            packed = sorted((pack.folder() / role).glob("*")) if pack else []
            source.files[role] = find_files(pattern, f"{role}_file", packed)
            source.pins[f"{role} data"] = pin(source.files[role])
    packed_test = pack.manifest.get("test") if pack else None
    if settings.test_file:
        packed = sorted((pack.folder() / "test").glob("*")) if pack and packed_test == settings.test_file else []
        source.test_files = find_files(settings.test_file, "test_file", packed)
        source.test_pin = pin(source.test_files)

    if not (name := settings.dataset_name):
        return source
    if pack and not Path(name).is_dir():
        if settings.test_split not in (None, packed_test):
            raise UserError(f"{pack.archive} lacks the split {settings.test_split}. Pack it again with --test_split.")
        source.packed_dataset, source.pins["data set"] = pack.folder() / "dataset", pack.manifest["data set"]
    elif Path(name).is_dir():
        source.pins["data set"] = pin(files_in(Path(name)).values())
    else:
        from huggingface_hub import dataset_info

        with downloading(f"the data set {name}"):
            source.dataset_revision = pinned_revision(name, pinned.get("data set")) or dataset_info(name).sha
        source.pins["data set"] = f"{name}@{source.dataset_revision}"
    if settings.test_split:
        source.test_pin = f"{source.pins['data set']} {settings.test_split}"
    return source


def find_files(pattern: str, setting: str, packed: list[Path] | None = None) -> list[Path]:
    if files := _matching_files(pattern) or packed:
        return files
    raise UserError(
        f"{setting}: there is no file or folder {pattern}. Check the path. "
        "A job sees only data/, what inputs= names, and staging."
    )


def _matching_files(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_file() or (pattern and path.is_dir()):
        return [path]
    if pattern in BUNDLED_SAMPLES and (bundled := Path(__file__).parents[2] / pattern).is_file():
        return [bundled]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (Path.glob refuses absolute patterns)
    return sorted(Path(match) for match in matches if Path(match).is_file())


def pinned_revision(name: str, pin: str | None) -> str | None:
    pinned_name, _, revision = (pin or "").partition("@")
    return revision if pinned_name == name else None
