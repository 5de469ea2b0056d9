"""Runs a micro-batch on a GPU as one long line of tokens with no padding, in which each attends only to its own row.

Only the stack of layers sees the line. What comes before and after, such as a task's head, has the padded batch.
"""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface

from htctune.models.precision import autocast_dtype
from htctune.models.stock import is_stock, unwrapped
from htctune.trainer.speed import packing
from htctune.trainer.speed.gpu import to_device

# In these, attention is the only way from one token to another, and it knows positions only by `position_ids`.
DECODERS = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "granite", "olmo2", "smollm3", "cohere")
ATTENTION = "htctune_within_rows"


def longest_row(model: Any) -> int:
    """Returns the longest row that this model can take flat, or 0 for none. A sliding window would cut longer ones."""
    if packing.can_pack(model):
        return sys.maxsize
    config = model.config
    if not (is_stock(model) and config.model_type in DECODERS):
        return 0
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return 0
    return getattr(config, "sliding_window", None) or sys.maxsize


@contextmanager
def flattened(model: Any, lengths: list[int]) -> Iterator[None]:
    """Flattens one micro-batch for both passes. Its rows have these lengths, and are padded on the right."""
    body = unwrapped(model).base_model
    is_decoder = model.config.model_type in DECODERS
    layers = body if is_decoder else body.encoder
    line: _Line

    def flatten(_: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        nonlocal line
        padded = args[0] if args else kwargs.pop("input_ids")  # for an encoder, their embeddings
        line = _Line(lengths, padded)
        AttentionInterface.register(ATTENTION, partial(_attend, line))
        positions = {"position_ids": line.positions[None]} if is_decoder else {}
        return (line.tokens_of(padded), *args[1:]), kwargs | positions | {"attention_mask": None}

    def unflatten(_: Any, __: Any, output: Any) -> None:
        output.last_hidden_state = line.padded(output.last_hidden_state)

    way_in = layers.register_forward_pre_hook(flatten, with_kwargs=True)
    with way_in, layers.register_forward_hook(unflatten), packing.attending_by(model, ATTENTION):
        yield


class _Line:
    """Where each row's tokens are. All of it is worked out on the host, which then has nothing to wait for."""

    def __init__(self, lengths: list[int], padded: torch.Tensor) -> None:
        self.rows, self.width = padded.shape[:2]
        lengths = [min(length, self.width) for length in lengths]  # a language model does not read the last column
        rows, positions = (torch.arange(self.width) < torch.tensor(lengths)[:, None]).nonzero(as_tuple=True)
        self.places, self.positions = to_device(torch.stack([rows * self.width + positions, positions]), padded.device)
        self.bounds = to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), padded.device)

    def tokens_of(self, padded: torch.Tensor) -> torch.Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)[None]

    def padded(self, states: torch.Tensor) -> torch.Tensor:
        zeros = states.new_zeros(self.rows * self.width, states.shape[-1])
        return zeros.index_copy(0, self.places, states[0]).unflatten(0, (self.rows, self.width))


def _attend(
    line: _Line, module: Any, query: Any, key: Any, value: Any, _: Any, dropout: float, scaling: float, **__: Any
) -> tuple[torch.Tensor, None]:
    # Autocast does not know this kernel. Rotating by position gives fp32, and so can a layer in 4 bits.
    dtype = autocast_dtype(value.device)
    query, key, value = (each[0].transpose(0, 1).to(dtype) for each in (query, key, value))
    return within_rows(query, key, value, line.bounds, line.width, dropout, module.is_causal, scaling)[None], None


def within_rows(
    query: Any, key: Any, value: Any, bounds: Any, longest: int, dropout: float, is_causal: bool, scale: float
) -> torch.Tensor:
    """Computes attention within each row, by flash attention.

    torch's varlen_attn calls the same kernel, but leaves out the dropout that BERT needs.
    """
    flash = torch.ops.aten._flash_attention_forward
    return flash(query, key, value, bounds, bounds, longest, longest, dropout, is_causal, False, scale=scale)[0]
