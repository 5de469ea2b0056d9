"""Checks that a pack still holds the user's files. A job sees only the pack, and could not know of a change."""

from pathlib import Path
from typing import Any

from htctune.cli.study.input_checksums import OF_SETTINGS
from htctune.cli.submit.request import Request
from htctune.data.packs import pack_contents
from htctune.data.sources import PINS, DataSource
from htctune.errors import UserError
from htctune.settings import Settings


def require_fresh(
    packs: dict[str, dict[str, Any] | None], request: Request, settings: Settings, model_pin: str, data: DataSource
) -> None:
    """Refuses a pack that does not hold the model and the data as they are now.

    `packs` maps each to its manifest, if that is known. A job prefers the files that travel by themselves.
    """

    def travels(path: str | None) -> bool:
        return any(Path(path or "").is_relative_to(item) for item in request.sent)

    pins = data.pins | {"model": model_pin}
    paths = {pin: getattr(settings, setting) for pin, setting in zip(PINS, OF_SETTINGS, strict=True)}
    packed = [name for name, pin in pins.items() if pin.startswith("content ") and not travels(paths[name])]
    if packed and (unknown := [pack for pack, manifest in packs.items() if manifest is None]):
        raise UserError(
            f"Cannot tell whether {unknown[0]} holds {paths[packed[0]]} as it is now. "
            "Run htctune pack with these settings in this folder. If it writes a pack by another name, send that one."
        )
    known = {pack: manifest for pack, manifest in packs.items() if manifest}
    matching = {pack: manifest for pack, manifest in known.items() if manifest["for"] == pack_contents(settings)}
    if len(known) == len(packs) and not matching:
        raise UserError(
            f"{next(iter(packs))} was packed for another model or other data. Run htctune pack with these settings."
        )
    test = settings.test_file or settings.test_split
    for pack, manifest in matching.items():
        for name in packed:
            if manifest.get("pins", pins).get(name) != pins[name]:  # the first format noted none
                raise UserError(f"The {name} has changed since {pack} was made. Run htctune pack again.")
        is_stale = manifest.get("test") != test or (settings.test_file and manifest["test pin"] != data.test_pin)
        if test and is_stale and not travels(settings.test_file):
            raise UserError(f"{pack} lacks the test data {test} as it is now. Run htctune pack again.")
