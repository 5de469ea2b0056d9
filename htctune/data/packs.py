"""Finds the pack that `htctune pack` has made for a run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from htctune.data import unpacking
from htctune.errors import UserError
from htctune.log import log
from htctune.settings import Settings
from htctune.storage.archive import checksum_of, peek

PACK_PREFIX = "htctune-pack-"
PACK_MANIFEST = "pack.json"


@dataclass
class Pack:
    """A model and its data in one archive, made by `htctune pack`."""

    archive: Path
    manifest: dict[str, Any]

    def folder(self) -> Path:
        return unpacking.unpacked(self.archive, "Pack it again.")


def find_pack(settings: Settings, only_model: bool = False) -> Pack | None:
    """Looks for a pack for these settings, in the places where `inputs=` puts one."""
    packs = {}
    for archive in sorted([*Path().glob(f"{PACK_PREFIX}*.tar"), *Path().glob(f"*/{PACK_PREFIX}*.tar")]):
        manifest = read_manifest(archive)
        wanted = pack_contents(settings)
        if all(manifest["for"][name] == wanted[name] for name in wanted if name.startswith("model") or not only_model):
            packs[checksum_of(archive)] = Pack(archive, manifest)
        else:
            log.warning(f"Ignoring {archive}, which was packed for another model or other data.")
    if len(packs) > 1:
        names = " and ".join(str(pack.archive) for pack in packs.values())
        raise UserError(f"{names} are packs for the same settings, with different content. Keep only the one you mean.")
    return next(iter(packs.values()), None)


def read_manifest(archive: Path) -> dict[str, Any]:
    try:
        return json.loads(peek(archive, PACK_MANIFEST))
    except ValueError:
        raise UserError(f"{archive} is damaged. Pack it again.") from None


def pack_contents(settings: Settings) -> dict[str, Any]:
    names = ["model_name_or_path", "model_revision", "train_file", "validation_file"]
    names += ["dataset_name", "dataset_config", "train_split", "validation_split"]
    return {name: getattr(settings, name) for name in names}
