"""Lays short rows end to end inside an encoder, so that on a CPU a whole step is one micro-batch with little padding.

Each token attends only to its own row, so the result is that of the padded batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# In these, a token's position enters with its embedding, and nothing in the encoder depends on it.
FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert", "electra")
MAX_WIDTH = 128  # beside a longer row, the short ones would pay too much for attention


def encoder_of(model: Any) -> torch.nn.Module | None:
    """Its stack of layers, if rows can be packed in it."""
    if model.config.model_type not in FAMILIES or getattr(model.config, "is_decoder", False):
        return None
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    encoder = base.base_model.encoder
    return encoder if type(encoder).__module__.startswith("transformers.") else None


@contextmanager
def packed(encoder: torch.nn.Module, lengths: list[int]) -> Iterator[None]:
    """For one micro-batch, whose rows have these lengths."""
    width = max(lengths)
    starts, lines = _places(lengths, width)
    is_token = torch.arange(width) < torch.tensor(lengths)[:, None]
    rows, positions = is_token.nonzero(as_tuple=True)
    slots = torch.tensor(starts)[rows] + positions
    owners = torch.full((lines * width,), -1).index_copy(0, slots, rows).view(lines, 1, width)

    def pack(_: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        states = _moved(args[0], rows * width + positions, slots, lines)
        is_foreign = owners[..., None] != owners[..., None, :]
        mask = states.new_zeros(is_foreign.shape).masked_fill(is_foreign, -torch.inf)
        return (states, *args[1:]), kwargs | {"attention_mask": mask}

    def unpack(_: Any, __: Any, output: Any) -> None:
        output.last_hidden_state = _moved(output.last_hidden_state, slots, rows * width + positions, len(lengths))

    with encoder.register_forward_pre_hook(pack, with_kwargs=True), encoder.register_forward_hook(unpack):
        yield


def _places(lengths: list[int], width: int) -> tuple[list[int], int]:
    """Each row goes into the first line that has room. Gives where each starts, and the number of lines."""
    filled: list[int] = []
    starts = []
    for length in lengths:
        line = next((line for line, used in enumerate(filled) if used + length <= width), len(filled))
        if line == len(filled):
            filled.append(0)
        starts.append(line * width + filled[line])
        filled[line] += length
    return starts, len(filled)


def _moved(states: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor, lines: int) -> torch.Tensor:
    """That many lines of zeros, with tokens from `states`. Both kinds of place count through all the lines."""
    _, width, size = states.shape
    tokens = states.flatten(0, 1).index_select(0, sources)
    return states.new_zeros(lines * width, size).index_copy(0, targets, tokens).view(lines, width, size)
