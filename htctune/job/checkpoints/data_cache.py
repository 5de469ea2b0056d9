"""Keeps data that was slow to prepare in the store, for the run's later starts and the rest of its sweep."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from htctune.errors import UserError
from htctune.job import software
from htctune.log import log
from htctune.storage.archive import Damaged, extract_archive, files_in, write_archive
from htctune.storage.claim import Claim
from htctune.storage.record import Record
from htctune.storage.store import PREPARED, Store

WORTH_KEEPING_SECONDS = 10


def fetch_or_make(folder: Path, make: Callable[[Path], None], archive: Path, store: Store, claim: Claim) -> Path:
    if folder.exists():
        raise UserError("job.once was called twice. Let one function prepare all that is to be kept.")
    with suppress(FileNotFoundError, Damaged):
        extract_archive(archive, folder)
        log.info(f"Using the prepared data in {archive}.")
        return folder
    folder.mkdir()
    began = time.monotonic()
    make(folder)
    store.clear(claim, PREPARED)
    if time.monotonic() - began >= WORTH_KEEPING_SECONDS:
        try:
            with claim.replacing(store.folder / archive.name) as file:
                write_archive(files_in(folder), file)
            archive.parent.mkdir(parents=True, exist_ok=True)
            (store.folder / archive.name).replace(archive)  # so a shared one, too, appears whole or not at all
        except OSError as error:
            log.warning(f"Cannot keep the prepared data in {archive.parent}: {error.strerror}.")
    return folder


def own_archive(record: Record, store: Store) -> Path:
    return store.folder / _name(record.identity)


def shared_archive(record: Record, folder: Path, unaffected_by: Collection[str]) -> Path:
    identity = {name: value for name, value in record.identity.items() if name not in unaffected_by}
    return folder / _name(identity | {"rules": record.rules})


def _name(identity: dict[str, Any]) -> str:
    """Names the archive after all that went into it, so that no change of data, settings or code meets stale tokens."""
    ingredients = [sorted(identity.items()), software.script_checksum(), software.versions()]
    return f"prepared-{xxhash.xxh64_hexdigest(repr(ingredients).encode())}.tar"
