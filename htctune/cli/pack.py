"""Packs a model and its data into one archive, for slots that cannot reach the Hub."""

import json
import tempfile
from pathlib import Path
from typing import Any

from htctune.data.packs import PACK_MANIFEST, PACK_PREFIX, pack_contents, read_manifest
from htctune.data.sources import find_data
from htctune.errors import UserError
from htctune.models.source import find_model, model_files, read_json
from htctune.settings import Settings
from htctune.storage.archive import documents_in, files_in, write_archive
from htctune.storage.replacing import write_whole

PACK_NOTES = Path(".packs")  # what each pack holds, since the pack itself may move out of the command's reach


def pack(settings: Settings, folder: Path) -> Path:
    """Writes the model and the data to one archive, and returns its path.

    Its name follows from its content, since OSDF caches by name.
    """
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder} to put the pack in.")
    data, model = find_data(settings, {}), find_model(settings, {})
    manifest = {"for": pack_contents(settings), "revision": model.revision, "pin": model.pin}
    manifest |= {"data set": data.pins.get("data set"), "pins": data.pins | {"model": model.pin}}
    manifest |= {"base": model.base.pin} if model.base else {}
    if data.test_pin:
        manifest |= {"test": settings.test_file or settings.test_split, "test pin": data.test_pin}

    with tempfile.TemporaryDirectory(dir=folder) as name:
        drafts = Path(name)
        (drafts / PACK_MANIFEST).write_text(json.dumps(manifest))
        if settings.dataset_name:
            from datasets import DatasetDict

            from htctune.data.formats.hub_datasets import load_splits

            DatasetDict(load_splits(settings, data)).save_to_disk(drafts / "dataset")
        files = files_in(drafts) | {f"model/{path.name}": path for path in model_files(model.with_weights())}
        if model.adapter:
            own_files = [path for path in model_files(model.adapter) if not path.name.startswith(("model", "pytorch"))]
            files |= {f"adapter/{path.name}": path for path in own_files}
        for role, paths in (data.files | {"test": data.test_files}).items():
            for index, path in enumerate(paths):
                for each in documents_in(path) if path.is_dir() else [path]:
                    files[Path(role, f"{index:06}-{path.name}", each.relative_to(path)).as_posix()] = each
        with (drafts / "pack").open("wb") as file:
            checksum = write_archive(files, file)
        archive = folder / f"{PACK_PREFIX}{checksum[:16]}.tar"
        write_whole(PACK_NOTES / f"{archive.name}.json", json.dumps(manifest))
        return (drafts / "pack").rename(archive)


def manifests_of(inputs: list[str]) -> dict[str, dict[str, Any] | None]:
    """Returns the manifest of each pack among a job's inputs.

    It is None for a pack behind a URL that was not made in this folder.
    """
    manifests: dict[str, dict[str, Any] | None] = {}
    for name in (name for name in inputs if PACK_PREFIX in name):
        path = Path(name.removeprefix("file://").partition("?")[0])
        if copy := next(filter(Path.is_file, [path, *[Path(path.name)] * ("://" in name)]), None):
            manifests[name] = read_manifest(copy)
        elif "://" in name:
            manifests[name] = read_json(PACK_NOTES / f"{path.name}.json") or None
    return manifests
