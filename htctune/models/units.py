"""Lets a head learn numbers near 0 and 1, while the model predicts in the user's units, in memory and on disk."""

from dataclasses import dataclass
from typing import Any

import torch

from htctune.models.pretrained import output_layer

# A new head gives small outputs. It learns sooner if an output of 1 stands for several standard deviations.
STEPS_PER_OUTPUT = 3


@dataclass(frozen=True)
class Units:
    """The mean of the user's numbers, and their standard deviation. As a forward hook, it converts a layer's output."""

    zero: float = 0.0
    step: float = 1.0

    def __call__(self, layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return output.float() * (STEPS_PER_OUTPUT * self.step) + self.zero

    def in_steps(self, outputs: torch.Tensor) -> torch.Tensor:
        return (outputs.float() - self.zero) / self.step


def units_of(model: Any) -> Units | None:
    hooks = (hook for layer in model.modules() for hook in layer._forward_hooks.values())
    return next((hook for hook in hooks if isinstance(hook, Units)), None)


def scale_output(model: Any, mean: float, spread: float) -> Units:
    """Converts the head's output, and its weights in `state_dict`. A checkpoint holds the unconverted weights."""
    if units := units_of(model):  # another trainer has had this model
        return units
    _, layer = output_layer(model)
    zero, scale = 0.0 if layer.bias is None else mean, STEPS_PER_OUTPUT * spread

    def convert_weights(_: Any, state: dict[str, torch.Tensor], prefix: str, __: Any) -> None:
        state[f"{prefix}weight"] = state[f"{prefix}weight"] * scale
        if layer.bias is not None:
            state[f"{prefix}bias"] = state[f"{prefix}bias"] * scale + zero

    units = Units(zero, spread)
    layer.register_forward_hook(units)
    layer.register_state_dict_post_hook(convert_weights)
    return units
