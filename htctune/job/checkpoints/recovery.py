"""Finds the checkpoint to go on from, wherever the run was kept before."""

import shutil
from pathlib import Path

from htctune.log import log
from htctune.storage.claim import Claim
from htctune.storage.inventory import Inventory
from htctune.storage.store import Store


def restore(inventory: Inventory, store: Store, claim: Claim, run_id: str, target: Path) -> int:
    """Unpacks the run's newest sound checkpoint, and returns its step. 0 means that there was none."""
    for checkpoint in inventory.discarded_checkpoints:
        if checkpoint.path.parent in claim.folders:
            claim.remove(checkpoint.path)
    own_ids = {run_id, *(found.record.id for found in inventory.checkpoints if found.record)}
    store.set_others_aside(claim, own_ids)  # before a copy could take the name of one
    _copy_newer_checkpoints(inventory, store, claim)
    step = store.restore(claim, run_id, target, own_ids)
    inventory.require_checkpoint(step)
    return step


def _copy_newer_checkpoints(inventory: Inventory, store: Store, claim: Claim) -> None:
    """Copies newer checkpoints into the store, so that it alone is enough.

    It takes two, in case the newest is damaged.
    """
    steps_in_store = [found.step for found in inventory.checkpoints if found.path.parent == store.folder]
    newer = [found.path for found in inventory.checkpoints if found.step > max(steps_in_store, default=0)]
    for path in newer[:2]:
        log.info(f"Copying {path} to {store.folder}, where the run goes on.")
        try:
            with path.open("rb") as source, claim.replacing(store.folder / path.name) as copy:
                shutil.copyfileobj(source, copy)
        except OSError as error:
            error.filename = error.filename or str(store.folder)  # a failed write does not say where
            raise
