"""Steers files of over 1 GB to staging or OSDF, as both pools ask."""

from collections.abc import Iterator
from pathlib import Path

from htctune.cli.submit.request import Request
from htctune.errors import UserError
from htctune.log import size
from htctune.pools import LARGE_FILE_BYTES
from htctune.storage.archive import files_in

# Where a large file goes, and the URL by which a job reaches it there.
PLACES = {
    "chtc": ("your staging folder", "osdf:///chtc/staging/N/NETID"),
    "ospool": ("/ospool/apXX/data/USER", "osdf:///ospool/apXX/data/USER"),
}


def refuse_large_inputs(request: Request, image: str) -> None:
    if request.pool not in PLACES:
        return
    for macro, names in (("inputs", request.sent), ("image", [image])):
        for path in _files(names):
            if path.stat().st_size > LARGE_FILE_BYTES:
                raise UserError(advice_for(path, request.pool, macro))


def advice_for(path: Path, pool: str, macro: str = "inputs") -> str:
    folder, url = PLACES[pool]
    return (
        f"{path} has {size(path.stat().st_size)}, and files over 1 GB must not travel from the access point. "
        f"Keep it in {folder}, and give {macro}={url}/{path.name}"
    )


def warning_for_model(request: Request, model_bytes: float) -> str | None:
    if request.pool not in PLACES or model_bytes <= LARGE_FILE_BYTES or request.macros.get("model_to"):
        return None
    folder, url = PLACES[request.pool]
    large = f"The model will have about {size(model_bytes)}, which is much for /home."
    if request.staging:
        return (
            f"{large} So it stays on staging, as an archive in {request.store().folder}. model_to=home brings it home."
        )
    return f"{large} model_to={url} sends it to {folder}."


def _files(names: list[str]) -> Iterator[Path]:
    for path in (Path(name) for name in names if name and "://" not in name):
        if path.is_file():
            yield path
        elif path.is_dir():
            yield from files_in(path).values()
