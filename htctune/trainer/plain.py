"""The plain way: whole padded batches through Trainer's own step, for the hooks that micro-batches cannot serve.

A loss of the user's own may be a mean, or compare rows with each other, so its parts need not add up to the whole.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import Trainer

from htctune.data.rows import Encoded
from htctune.errors import UserError
from htctune.job.machine import ranks
from htctune.trainer.task_loss import TaskLoss


class PlainRows(torch.utils.data.Dataset):
    """Gives the kit's rows the form that Hugging Face's collators and models expect. Other rows pass through."""

    def __init__(self, rows: Any, task: TaskLoss) -> None:
        self.rows, self.task = rows, task

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Encoded:
        row = {name: cell for name, cell in self.rows[index].items() if cell is not None}
        if self.task.has_targets(row):
            users_columns = {name: cell for name, cell in row.items() if name not in self.task.row_types()}
            row = self.task.inputs(row) | {"labels": self.task.target(row)} | users_columns
        elif "label" in row:
            row["labels"] = row.pop("label")
        return {"attention_mask": [1] * len(row["input_ids"])} | row


def overrides(trainer: Trainer, method: str) -> bool:
    return getattr(getattr(trainer, method), "__func__", None) is not getattr(Trainer, method)


def has_own_loss(model: Any) -> bool:
    """Tells whether the model's loss may be more than the task's. Ask before Trainer wraps its `forward`."""
    if hasattr(model, "get_base_model"):  # it has an adapter
        model = model.get_base_model()
    is_users = not getattr(model.forward, "__module__", "").startswith("transformers.")
    takes_labels = "labels" in inspect.signature(model.forward).parameters
    balances_experts = getattr(model.config.get_text_config(), "output_router_logits", False)
    return (is_users and takes_labels) or "_loss_function" in vars(model) or balances_experts


def own_loss_or_collator(trainer: Any) -> str | None:
    """Names the user's hook that changes the loss, if there is one."""
    if trainer.compute_loss_func:
        return "compute_loss_func"
    if overrides(trainer, "compute_loss"):
        return "compute_loss"
    if trainer.model_has_own_loss:
        return "model's own loss"
    return "data_collator" if trainer.data_collator is not trainer.default_collator else None


@contextmanager
def mean_for_each_batch(args: Any) -> Iterator[None]:
    """Keeps Trainer from weighing each GPU's loss by its targets, which drops some GPUs' from the last batch."""
    usual = args.average_tokens_across_devices
    args.average_tokens_across_devices = False
    try:
        yield
    finally:
        args.average_tokens_across_devices = usual


def refuse_what_it_ignores(trainer: Any, reason: str) -> None:
    args = trainer.args
    if trainer.memory.token_budget:
        raise UserError(f"token_budget would do nothing: {reason} rules out micro-batches. Leave it out.")
    if trainer.task.settings.class_weights == "balanced":
        raise UserError(f"class_weights would do nothing: {reason} takes the place of the task's loss. Leave it out.")
    if trainer.compute_loss_func and args.label_smoothing_factor:
        raise UserError("label_smoothing_factor would do nothing: smooth the labels in your compute_loss_func.")
    if trainer.model_has_own_loss and args.label_smoothing_factor:
        raise UserError("label_smoothing_factor would replace your model's own loss. Leave it out.")
    if args.per_device_train_batch_size % ranks.count():
        raise UserError(f"With {reason}, each GPU needs as many rows. Make batch_size a multiple of {ranks.count()}.")
