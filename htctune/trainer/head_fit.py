"""Fits a new head to the outputs of the untouched model, as a logistic regression, before the first step.

From a random start, a head spends hundreds of steps on growing its weights, and few rows do not give that many.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from htctune.data.rows import Encoded
from htctune.job.machine import ranks
from htctune.log import log
from htctune.models.pretrained import output_layer
from htctune.models.stock import is_stock
from htctune.trainer import fsdp
from htctune.trainer.task_loss import TaskLoss

MAX_ROWS = 2048
PENALTY = 0.2  # on the squared weights, for features whose mean squared length is 1
# Dropout spreads the features by this share of their length. Without it, they may differ so little that the head would
# get huge weights, and the first step would throw its outputs far off.
MIN_SPREAD = 0.3


def can_fit_head(trainer: Any) -> bool:
    if is_stock(trainer.model) and trainer.is_encoded_by_task(trainer.train_dataset) and not trainer.model_has_own_loss:
        return True
    log.info("The head is not fitted before the first step, since the script has changed the model or its rows.")
    return False


def fit_head(trainer: Any) -> None:
    task, model, args = trainer.task, trainer.model, trainer.args
    count = min(MAX_ROWS, args.max_steps * task.settings.batch_size) if args.max_steps > 0 else MAX_ROWS
    chosen = np.random.default_rng(args.seed).permutation(len(trainer.train_dataset))[:count]
    rows = [trainer.train_dataset[int(index)] for index in chosen]
    log.info(f"Fitting the head to the model's outputs for {len(rows):,} rows.")

    model.train()  # so that the head does not lean on differences that dropout would drown
    parts = gather_object(trainer.without_gradients(rows, partial(_features_and_targets, task)))
    features, targets = (torch.cat(side) for side in zip(*parts, strict=True))
    loss, has_bias = partial(task.head_loss, targets=targets), output_layer(model)[1].bias is not None
    weight, bias = ranks.on_main(lambda: _regression(features.double(), model.config.num_labels, loss, has_bias))
    with fsdp.head_made_whole(model):
        _, layer = output_layer(model)
        layer.weight.data.copy_(weight)
        if has_bias:
            layer.bias.data.copy_(bias)


def _features_and_targets(task: TaskLoss, rows: list[Encoded]) -> tuple[torch.Tensor, torch.Tensor]:
    """Has the output layer pass its input on, so that the model returns that in place of each row's logits."""
    with output_layer(task.model)[1].register_forward_hook(lambda _, inputs, __: inputs[0]):
        return task.logits(rows).cpu(), torch.tensor([task.target(row) for row in rows])


def _regression(
    features: torch.Tensor, outputs: int, loss: Callable[[torch.Tensor], torch.Tensor], has_bias: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Finds the weights and the bias with the lowest loss. The features are standardized, so one penalty suits all."""
    mean = features.mean(0) * has_bias
    spread, length = (each.square().sum(1).mean().sqrt() for each in (features - mean, features))
    scale = spread.clamp(min=MIN_SPREAD * length + 1e-6)
    inputs = torch.nn.functional.pad((features - mean) / scale, (0, 1), value=float(has_bias))
    weights = inputs.new_zeros(outputs, inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        value = (loss(inputs @ weights.T) + PENALTY / 2 * weights.square().sum()) / len(inputs)
        value.backward()
        return value

    optimizer.step(objective)
    weight = weights.detach()[:, :-1] / scale
    return weight, weights.detach()[:, -1] - weight @ mean
