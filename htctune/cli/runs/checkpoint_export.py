"""Turns a checkpoint into a run of its own that has no step left to take. Its job only delivers the model."""

import json
import secrets
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from htctune.cli.submit.request import Request
from htctune.errors import UserError
from htctune.settings.flags import run_name
from htctune.storage.archive import Damaged, extract_archive, files_in, write_archive
from htctune.storage.inventory import Checkpoint, Inventory
from htctune.storage.record import FORMAT, RECORD_FILE, Record, without_timings
from htctune.storage.replacing import drafting
from htctune.storage.store import WEIGHT_SHARDS

STATE = "trainer_state.json"
# What the run was submitted with, and its export does without.
OF_TRAINING = ("gpus", "use_wandb", "fsdp", "test_file", "max_new_tokens", "answer_pattern")


def request_for_export(source: Request, inventory: Inventory, best: bool | None) -> tuple[Request, int]:
    """Writes the new run's one checkpoint. `best` None means the best weights if they are tracked, else the latest."""
    record = inventory.record
    if record and record.is_prediction:
        raise UserError(f"{source.run} is a prediction, and has no model. Submit it again to finish it.")
    if record and record.state == "finished" and all(found.step < record.step for found in inventory.checkpoints):
        model = record.delivered_to or f"results/{source.run}/model"
        raise UserError(f"{source.run} has finished, and has no checkpoint left. Its model is {model}.")
    if not record or not inventory.checkpoints:
        raise UserError(
            f"{source.run} has no checkpoint to export. `htctune stop {source.run}` makes a running job save."
        )

    with tempfile.TemporaryDirectory(dir=inventory.results.parent, prefix=".export-") as scratch:
        folder = Path(scratch, "checkpoint")
        checkpoint = _unpack_a_sound_one(inventory.checkpoints, folder)
        step = _choose_weights(folder, checkpoint.step, best)
        name = run_name([f"{source.run[:80]}-step-{step}"])
        request = Request(name, {"gpus": "0"} | source.macros, source.values, source.script_flags)
        _write_run(request, record, folder, checkpoint.step)
    return request, step


def _unpack_a_sound_one(checkpoints: list[Checkpoint], folder: Path) -> Checkpoint:
    for checkpoint in checkpoints:
        try:
            extract_archive(checkpoint.path, folder)
        except (Damaged, FileNotFoundError) as cause:  # a running job may have pruned it meanwhile
            print(f"Skipping {checkpoint.path}: {cause}.")
        else:
            return checkpoint
    raise UserError("None of the run's checkpoints is sound.")


def _choose_weights(folder: Path, step: int, best: bool | None) -> int:
    """Makes the checkpoint a final one, and returns the step that its weights are of."""
    position = json.loads((folder / "position.json").read_text())
    if best and position["best_step"] is None:
        raise UserError("This run has no best checkpoint. That needs --load_best_model_at_end, and an evaluation.")
    if best is False and position["is_final"] and position["best_step"] not in (None, step):
        raise UserError("This run has finished, and has kept only its best weights.")

    if position["best_step"] is not None and best is not False:
        step = position["best_step"]
        if not position["is_final"]:
            (folder / "best.safetensors").replace(folder / "model.safetensors")
    else:
        history = json.loads((folder / STATE).read_text())["log_history"]
        evaluation: dict[str, Any] = next(
            (event for event in history if event["step"] == step and "eval_loss" in event), {}
        )
        scores = {name: value for name, value in without_timings(evaluation).items() if name != "step"}
        position |= {"best_step": None, "metrics": scores, "warnings": []}  # nothing of other weights is theirs
    position |= {"is_over": True, "is_final": True, "owes_evaluation": False}
    (folder / "position.json").write_text(json.dumps(position))
    return step


def _write_run(request: Request, source: Record, folder: Path, step: int) -> None:
    store, earlier = request.store(), request.inventory()
    if earlier.record and (earlier.record.identity != source.identity or earlier.record.exported_from != source.id):
        raise UserError(f"There is a run {request.run} already, and it is no export of this one. Move it away first.")
    if earlier.checkpoints:
        return
    record = replace(source, run=request.run, id=secrets.token_hex(4), exported_from=source.id, format=FORMAT)
    record = replace(record, state="stopped", step=step, checkpoint_step=step, starts=[], job=None, staging="")
    record = replace(record, metrics={}, evaluation={}, model_files={}, test={}, error=None, updated=time.time())
    record.delivered_to, record.checksums, record.warnings = None, {}, []
    (folder / RECORD_FILE).write_bytes(record.to_json())
    kept: tuple[str, ...] = ("model.safetensors", "position.json", STATE, RECORD_FILE)
    if not (folder / "model.safetensors").exists():
        kept += tuple(f"{WEIGHT_SHARDS}/{name}" for name in files_in(folder / WEIGHT_SHARDS))

    with drafting(store.folder / f"checkpoint-{step}.tar") as draft, draft.open("wb") as file:
        write_archive({name: path for name, path in files_in(folder).items() if name in kept}, file)
