"""Notices when training has stopped making sense: a loss that is not finite, or fp16 that keeps overflowing."""

from typing import Any

import torch

from htctune.errors import Failure, MachineError, UserError
from htctune.job.machine import ranks
from htctune.job.machine.device import has_bf16
from htctune.log import log
from htctune.resume.weights import are_finite

MAX_BAD_STEPS = 20  # fp16 skips a few while it finds its scale


class Health:
    def __init__(self, model: torch.nn.Module, scaler: Any) -> None:
        self.watch(model, scaler)
        self.loss_is_finite: Any = True  # stays on the GPU until the step is over, since a look at it is a wait
        self.has_explained_skip = False
        self.bad_steps = 0  # in a row

    def watch(self, model: torch.nn.Module, scaler: Any) -> None:
        """Notes the model and fp16's scale.

        It is called again before the first step, by when a checkpoint may have changed the scale.
        """
        self.model, self.scaler = model, scaler
        self.scale = scaler.get_scale() if scaler else 0

    def see(self, loss: torch.Tensor) -> None:
        self.loss_is_finite = loss.isfinite().all() & self.loss_is_finite

    def end_step(self, step: int, is_last: bool) -> None:
        # With a fused optimizer, a lower scale is the only sign that fp16 skipped the step.
        previous_scale, self.scale = self.scale, self.scaler.get_scale() if self.scaler else 0
        was_skipped = self.scale < previous_scale
        if was_skipped and not self.has_explained_skip:
            self.has_explained_skip = True
            log.info(f"fp16 overflowed, so step {step} was skipped. Now and then, that is normal.")
        (is_bad,) = ranks.highest(was_skipped or not self.loss_is_finite)
        self.loss_is_finite = True
        self.bad_steps = self.bad_steps + 1 if is_bad else 0
        if not is_bad:
            return
        require_finite_weights(self.model, step)
        # Each overflow halves the scale, which grows back only slowly. Below 1, small gradients round to zero.
        has_collapsed = self.scaler and self.scale < 1
        if has_collapsed or self.bad_steps >= MAX_BAD_STEPS or (is_last and self.bad_steps == step):
            raise _overflowed(step) if self.scaler else _diverged(step)


def require_one_precision(args: Any) -> None:
    """Refuses a job in which only some processes use fp16.

    A process in fp16 scales its loss, so its gradients would drown those of a process that does not.
    """
    uses_fp16, does_without = ranks.highest(args.fp16, not args.fp16)
    if uses_fp16 and does_without:
        raise MachineError(
            "This machine's GPUs differ, and the script's processes do not train in the same precision. The job looks "
            "for another machine. To run on any, let the script choose the same precision for every GPU."
        )


def require_finite_weights(model: torch.nn.Module, step: int) -> None:
    if not are_finite(model):
        raise _diverged(step)


def _overflowed(step: int) -> Failure:
    if torch.cuda.is_available() and has_bf16():  # so fp16 was asked for, and every other GPU would use it too
        return UserError(
            f"This model overflows in fp16 too often to learn (at step {step}). Start over without --fp16."
        )
    return MachineError(
        f"This model overflows in fp16, which this GPU needs, too often to learn (at step {step}). "
        "The job looks for a GPU with bf16. To stay on older GPUs, start over with --fp16 false."
    )


def _diverged(step: int) -> UserError:
    return UserError(
        f"The loss or the weights are no longer finite at step {step}, so training has stopped. Earlier "
        "checkpoints are untouched. Lower --learning_rate or add --warmup_steps, with a new run name or --start_over."
    )
