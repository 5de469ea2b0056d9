"""Tries a user's own `summed_loss` once, for the mistakes that would train a wrong model without an error."""

from copy import copy
from typing import Any

import torch

from htctune.errors import UserError


@torch.no_grad()
def check_loss(task: Any, logits: torch.Tensor, targets: torch.Tensor) -> None:
    loss = task.summed_loss(logits, targets)
    twice = task.summed_loss(torch.cat([logits, logits]), torch.cat([targets, targets]))
    if loss.dim() or (loss != 0 and torch.isclose(twice, loss, rtol=0.01, atol=0)):
        raise UserError('summed_loss has to return the sum over its rows, and not a mean. Try reduction="sum".')

    changes = {"label_smoothing_factor": ("smoothing", task.smoothing / 2)} if task.smoothing else {}
    if task.class_weights is not None:
        changes["class_weights"] = "class_weights", 2 * task.class_weights
    for flag, (name, value) in changes.items():
        setattr(changed := copy(task), name, value)
        if changed.summed_loss(logits, targets) == loss:
            raise UserError(f"{flag} would do nothing: your summed_loss does not use self.{name}. Leave it out.")
