"""Lets a head learn numbers near 0 and 1, while the model answers in the user's units, in memory and on disk."""

from dataclasses import dataclass
from typing import Any

import torch

from htctune.worker.pretrained import output_layer

# A new head gives small outputs. It learns sooner if an output of 1 stands for several standard deviations.
STEPS_PER_OUTPUT = 3


@dataclass(frozen=True)
class Units:
    """The mean of the user's numbers, and their standard deviation."""

    zero: float = 0.0
    step: float = 1.0

    def in_steps(self, answers: torch.Tensor) -> torch.Tensor:
        return (answers.float() - self.zero) / self.step


def answer_in(model: Any, mean: float, spread: float) -> Units:
    """A checkpoint holds the head's own weights, since it is not made from `state_dict`."""
    if hasattr(model, "units"):  # another trainer has had this model
        return model.units
    _, layer = output_layer(model)
    units = model.units = Units(0.0 if layer.bias is None else mean, spread)
    scale = STEPS_PER_OUTPUT * units.step

    def convert_output(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        return output.float() * scale + units.zero

    def convert_weights(_: Any, state: dict[str, torch.Tensor], prefix: str, __: Any) -> None:
        state[f"{prefix}weight"] = state[f"{prefix}weight"] * scale
        if layer.bias is not None:
            state[f"{prefix}bias"] = state[f"{prefix}bias"] * scale + units.zero

    layer.register_forward_hook(convert_output)
    layer.register_state_dict_post_hook(convert_weights)
    return units
