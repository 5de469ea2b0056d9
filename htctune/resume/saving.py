"""The overrides that decide what a checkpoint holds."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config as serialization
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from htctune.errors import UserError
from htctune.job.job import BaseJob
from htctune.job.machine import device, ranks
from htctune.job.machine.fsdp_tensors import is_sharded
from htctune.resume import fsdp_checkpoint
from htctune.resume.extras import TrainerExtras
from htctune.resume.health import require_finite_weights
from htctune.resume.weights import BestWeights, load_weights, save_weights
from htctune.storage.archive import Writer
from htctune.storage.store import OPTIMIZER_SHARDS, START_OVER

WEIGHTS, BEST_WEIGHTS, POSITION = "model.safetensors", "best.safetensors", "position.json"
EVENTS_SENT = "events-sent.json"


@dataclass
class Position:
    """What an exact resume needs and Trainer does not save."""

    owes_evaluation: bool = False  # one was due at this step, and a signal came before it had ended
    evaluated_step: int = -1
    is_in_epoch: bool = False  # the callbacks have not yet heard of the end of this step's epoch
    is_over: bool = False  # no step is left to take
    is_final: bool = False  # the weights are those to deliver
    best_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # of the weights that would be delivered
    warnings: list[str] = field(default_factory=list)  # about those weights, once they are final
    logged_step: int = 0
    unlogged_loss: list[float] = field(default_factory=lambda: [0.0])  # for each process


class Saving(Trainer):
    model: Any
    optimizer: Any
    lr_scheduler: Any

    def _set_up(self, job: BaseJob, saves_own_optimizer: bool) -> None:
        """Stands for `__init__`, since the trainer exists already when it gets these overrides."""
        self.job, self.saves_own_optimizer = job, saves_own_optimizer
        self.has_shards = is_sharded(self.model)
        self.position = Position()
        self.best = BestWeights((job.resume_from or job.scratch) / BEST_WEIGHTS)
        self.events_sent: int | None = 0  # how many of the log's events W&B's server has had, if that is known
        self.defers_optimizer = False  # in the save under way
        if job.resume_from:
            self.position = Position(**json.loads((job.resume_from / POSITION).read_text()))
            sent = job.resume_from / EVENTS_SENT
            self.events_sent = json.loads(sent.read_text()) if sent.exists() else None

    def note_events_sent(self, count: int) -> None:
        self.events_sent = count

    def write_checkpoint(self, folder: Path, is_last: bool) -> dict[str, Writer]:
        """Writes a checkpoint, and returns the files that are still in memory.

        Trainer finds the same folder by itself, from its output_dir and the step.
        """
        require_finite_weights(self.model, self.state.global_step)
        self.position.is_over |= self.control.should_training_stop
        self.position.logged_step = self._globalstep_last_logged
        self.position.unlogged_loss = self.accelerator.gather(self._tr_loss.reshape(1)).tolist()
        # The optimizer holds two thirds of the bytes. If no step will change them, they need no copy in scratch.
        self.defers_optimizer = is_last and not (
            self.args.save_only_model or self.saves_own_optimizer or self.has_shards
        )
        if self.has_shards:  # before anything that could fail in one process alone, and leave the others waiting
            fsdp_checkpoint.save(self.model, None if self.args.save_only_model else self.optimizer, folder)
        with self._writing_to(self.job.scratch):
            self._save_checkpoint(self.model_wrapped, None)
            self.callback_handler.on_save(self.args, self.state, self.control)
        return {OPTIMIZER_NAME: partial(_write_state, self.optimizer.state_dict())} if self.defers_optimizer else {}

    @contextmanager
    def _writing_to(self, folder: Path) -> Iterator[None]:
        usual = self.args.output_dir
        self.args.output_dir = str(folder)
        try:
            yield
        finally:
            self.args.output_dir = usual

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not _internal_call:
            return super().save_model(output_dir)
        if ranks.is_main():
            folder = Path(output_dir or "")
            if not self.has_shards:
                save_weights(self.model, folder / WEIGHTS)
            (folder / POSITION).write_text(json.dumps(asdict(self.position)))
            (folder / EVENTS_SENT).write_text(json.dumps(self.events_sent))
            # Every checkpoint holds the best weights, so that none depends on another.
            if self.position.best_step is not None and not self.position.is_final:
                self.best.write()
                (folder / BEST_WEIGHTS).hardlink_to(self.best.path)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with _without_crc():
            if not (self.defers_optimizer or self.has_shards):
                super()._save_optimizer_and_scheduler(output_dir)
            elif ranks.is_main():
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        if isinstance(self, TrainerExtras):
            state = [device.device_name(self.args.device), *self.device_state()]
            _device_state_file(output_dir).write_text(json.dumps(state))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if (path := Path(resume_from_checkpoint, WEIGHTS)).exists():
            load_weights(self.model, path)
        else:
            fsdp_checkpoint.load_weights(self.model, path.parent)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        settings = set(self.optimizer.param_groups[0])
        try:
            if checkpoint and self._needs_sharded_loader(Path(checkpoint)):
                fsdp_checkpoint.load_optimizer(self.optimizer, Path(checkpoint))
                self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
            else:
                super()._load_optimizer_and_scheduler(checkpoint)
            lacking = settings - set(self.optimizer.param_groups[0])  # which marks another kind of optimizer
        except (KeyError, IndexError, ValueError) as error:
            lacking = {str(error)}
        if lacking:
            raise UserError(
                f"The checkpoint's optimizer is not the one that the script now makes ({min(lacking)}). "
                f"Undo the change to the code or libraries, choose a new run name, or {START_OVER}."
            )
        if checkpoint and isinstance(self, TrainerExtras) and _device_state_file(checkpoint).exists():
            name, *state = json.loads(_device_state_file(checkpoint).read_text())
            if name == device.device_name(self.args.device):
                self.restore_device_state(state)

    def _needs_sharded_loader(self, checkpoint: Path) -> bool:
        """Tells whether fsdp_checkpoint.py has to load the optimizer. A run's last checkpoint has no optimizer."""
        return (checkpoint / OPTIMIZER_SHARDS).exists() or (self.has_shards and (checkpoint / OPTIMIZER_NAME).exists())

    def _load_callback_state(self) -> None:
        """Restores the callbacks' state in place.

        Trainer puts it into new objects, but the script may hold on to those that it made.
        """
        originals = list(self.callback_handler.callbacks)
        super()._load_callback_state()
        restored = list(self.callback_handler.callbacks)
        for original in originals:
            successor = next(callback for callback in restored if type(callback) is type(original))
            restored.remove(successor)
            vars(original).update(vars(successor))
        self.callback_handler.callbacks = originals

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.accelerator.scaler is not None:  # the last GPU may have used fp16, and this one bf16
            super()._load_scaler(checkpoint)

    def _save_rng_state(self, output_dir: str) -> None:
        """Saves nothing: see randomness.py."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Loads nothing: see randomness.py."""


def _device_state_file(checkpoint: str) -> Path:
    """Names the file for what a trainer has learnt about its kind of GPU, such as how many tokens fit."""
    return Path(checkpoint, f"fit-{ranks.rank()}.json")


def _without_crc() -> Any:
    """Turns torch's CRC off inside a block. The archive has a checksum of its own, and a far quicker one."""
    return serialization.patch("save.compute_crc32", False)  # type: ignore[attr-defined]


def _write_state(state: dict[str, Any], file: Any) -> None:
    try:
        with _without_crc():
            torch.save(state, file)
    except RuntimeError as error:
        raise error.__context__ or error from None  # torch buries a full disk under a complaint of its own
