"""Turns a checkpoint into a run of its own that has no step left to take. Its job only delivers the model."""

import json
import secrets
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from htctune.access.request import Request
from htctune.errors import UserError
from htctune.settings.flags import OWN_FIELDS, run_name
from htctune.storage.account import Account, Checkpoint
from htctune.storage.archive import Damaged, extract_archive, files_in, write_archive
from htctune.storage.record import FORMAT, RECORD_FILE, Record, without_timings
from htctune.storage.store import WEIGHT_SHARDS

STATE = "trainer_state.json"


def request_for_export(source: Request, account: Account, best: bool | None) -> tuple[Request, int]:
    """Writes the new run's one checkpoint. `best` None means the best weights if they are tracked, else the latest."""
    record = account.record
    if record and record.is_prediction:
        raise UserError(f"{source.run} is a prediction, and has no model. Submit it again to finish it.")
    if record and record.state == "finished" and all(found.step < record.step for found in account.checkpoints):
        model = record.delivered_to or f"results/{source.run}/model"
        raise UserError(f"{source.run} has finished, and has no checkpoint left. Its model is {model}.")
    if not record or not account.checkpoints:
        raise UserError(
            f"{source.run} has no checkpoint to export. `htctune stop {source.run}` makes a running job save."
        )
    is_own_script = "task" not in record.settings
    if is_own_script and "script" not in source.macros:
        raise UserError(
            f"{source.run} was made by a script of your own. Give its script= and flags, as you submitted it."
        )

    with tempfile.TemporaryDirectory(dir=account.results.parent, prefix=".export-") as scratch:
        folder = Path(scratch, "checkpoint")
        checkpoint = _unpack_a_sound_one(account.checkpoints, folder)
        step = _choose_weights(folder, checkpoint.step, best)
        name = run_name([f"{source.run[:80]}-step-{step}"])
        values = _as_typed(record.settings) | source.values if source.uses_settings else source.values
        request = Request(name, {"gpus": "0"} | source.macros, values, source.script_flags)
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
        position |= {"best_step": None, "metrics": scores}  # no score of other weights may be taken for theirs
    position |= {"is_over": True, "is_final": True, "owes_evaluation": False}
    (folder / "position.json").write_text(json.dumps(position))
    return step


def _write_run(request: Request, source: Record, folder: Path, step: int) -> None:
    store, earlier = request.store(), request.account()
    if earlier.record and (earlier.record.identity != source.identity or earlier.record.exported_from != source.id):
        raise UserError(f"There is a run {request.run} already, and it is no export of this one. Move it away first.")
    if earlier.checkpoints:
        return
    record = replace(source, run=request.run, id=secrets.token_hex(4), exported_from=source.id, format=FORMAT)
    record = replace(record, state="stopped", step=step, checkpoint_step=step, starts=[], job=None, staging="")
    record = replace(record, metrics={}, evaluation={}, model_files={}, test={}, error=None, updated=time.time())
    record.delivered_to = None
    (folder / RECORD_FILE).write_bytes(record.to_json())
    kept: tuple[str, ...] = ("model.safetensors", "position.json", STATE, RECORD_FILE)
    if not (folder / "model.safetensors").exists():
        kept += tuple(f"{WEIGHT_SHARDS}/{name}" for name in files_in(folder / WEIGHT_SHARDS))

    store.folder.mkdir(parents=True, exist_ok=True)
    with (draft := store.folder / ".checkpoint.part").open("wb") as file:
        write_archive({name: path for name, path in files_in(folder).items() if name in kept}, file)
    draft.replace(store.folder / f"checkpoint-{step}.tar")


def _as_typed(settings: dict[str, Any]) -> dict[str, Any]:
    """The run's settings, as a recipe would give them."""

    def as_text(value: Any) -> Any:
        if isinstance(value, list):
            return [str(item) for item in value]
        return value if isinstance(value, str) else json.dumps(value)

    of_the_job = (
        "run",
        "start_over",
        "use_wandb",
        "fsdp",
        "test_file",
        "test_split",
        "max_new_tokens",
        "answer_pattern",
    )
    defaults = {name: field.default for name, field in OWN_FIELDS.items()}
    given = {name: value for name, value in settings.items() if value not in (None, defaults.get(name))}
    return {name: as_text(value) for name, value in given.items() if name not in of_the_job}
