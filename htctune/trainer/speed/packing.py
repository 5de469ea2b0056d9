"""Lays short rows end to end inside an encoder, so that on a CPU a whole step is one micro-batch with little padding.

The layers see one long row of tokens. Attention folds it into lines, which each hold a few rows, and a token attends
only to its own row. So the result is that of the padded batch.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from htctune.models.stock import is_stock, unwrapped

# In these, a token's position enters with its embedding, and nothing in the encoder depends on it.
FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert", "electra")
MAX_WIDTH = 128  # beside a longer row, the short ones would pay too much for attention
# Sizes are padded to multiples of these, since oneDNN writes new code for each shape of product that it meets.
ROUND_TOKENS, ROUND_WIDTH = 32, 16
GAP = -1  # a place that holds no token
ATTENTION = "htctune_in_lines"


def can_pack(model: Any) -> bool:
    """Tells whether packing is safe. A layer of the user's own may rely on the batch's shape."""
    return is_stock(model) and model.config.model_type in FAMILIES and not getattr(model.config, "is_decoder", False)


@contextmanager
def attending_by(model: Any, name: str) -> Iterator[None]:
    """Switches to the attention of that name in AttentionInterface. transformers then makes no mask."""
    usual = model.config._attn_implementation
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = usual


@contextmanager
def packed(model: Any, lengths: list[int], stays_in_bf16: bool = False) -> Iterator[None]:
    """Packs one micro-batch, whose rows have these lengths, for its forward and backward pass.

    Autocast alone would go back to fp32 after each product, and cast again for the next.
    """
    base = unwrapped(model)
    embeddings, encoder = base.base_model.embeddings, base.base_model.encoder
    longest = max(lengths)
    padded = _Layout(lengths, [row * longest for row in range(len(lengths))], len(lengths), longest)
    lines = _lines(lengths)
    is_same_row = lines.rows[:, None, :, None] == lines.rows[:, None, None, :]
    AttentionInterface.register(ATTENTION, partial(_attend, lines, is_same_row))

    def pack(_: Any, args: tuple) -> torch.Tensor:
        return padded.tokens_of(args[0])

    def cast_once(_: Any, args: tuple) -> tuple:
        return (args[0].bfloat16(), *args[1:]) if stays_in_bf16 else args

    def unpack(_: Any, __: Any, output: Any) -> None:
        output.last_hidden_state = padded.lay_out(output.last_hidden_state)

    def keep_first_tokens(_: Any, args: tuple) -> tuple:
        firsts = torch.tensor([0, *lengths[:-1]]).cumsum(0)
        return tuple(states[0, firsts, None] for states in args)

    if type(base).__name__.endswith("ForSequenceClassification"):
        # Its head reads each row's first token alone, so the others have done their work after the last attention.
        way_back = encoder.layer[-1].attention.output.register_forward_pre_hook(keep_first_tokens)
    else:
        way_back = encoder.register_forward_hook(unpack)
    way_in = embeddings.LayerNorm.register_forward_pre_hook(pack)  # each token has its position by then
    with way_in, way_back, encoder.register_forward_pre_hook(cast_once), attending_by(model, ATTENTION):
        yield


def first_tokens_alone(model: Any) -> AbstractContextManager:
    """Drops all but each row's first token after the last attention, since a classifier's head reads no other."""
    if not (can_pack(model) and type(model).__name__.endswith("ForSequenceClassification")):
        return nullcontext()
    last = model.base_model.encoder.layer[-1].attention.output
    return last.register_forward_pre_hook(lambda _, args: tuple(states[:, :1] for states in args))


class _Layout:
    """Where the long row's tokens lie in a grid of `height` lines. `starts` counts through all the lines."""

    def __init__(self, lengths: list[int], starts: list[int], height: int, width: int) -> None:
        rows, positions = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).nonzero(as_tuple=True)
        places = torch.tensor(starts)[rows] + positions
        empty = torch.full((height * width,), GAP)
        self.place_of_token = pad(places, (0, -len(places) % ROUND_TOKENS), value=GAP)
        self.token_at_place = empty.index_copy(0, places, torch.arange(len(places)))
        self.rows = empty.index_copy(0, places, rows).view(height, width)  # whose token is at each place

    def lay_out(self, tokens: torch.Tensor) -> torch.Tensor:
        return _Moved.apply(tokens.squeeze(0), self.token_at_place, self.place_of_token).unflatten(0, self.rows.shape)

    def tokens_of(self, grid: torch.Tensor) -> torch.Tensor:
        return _Moved.apply(grid.flatten(0, 1), self.place_of_token, self.token_at_place)[None]


class _Moved(torch.autograd.Function):
    """No token goes to two places, so its gradient moves back as it came. Plain indexing would add up, slowly."""

    @staticmethod
    def forward(context: Any, states: torch.Tensor, sources: torch.Tensor, way_back: torch.Tensor) -> torch.Tensor:
        context.way_back = way_back
        return _picked(states, sources)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple:
        return _picked(gradient, context.way_back), None, None


def _picked(states: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    (gaps,) = (sources == GAP).nonzero(as_tuple=True)
    return states.index_select(0, sources.clamp(min=0)).index_fill_(0, gaps, 0)


def _lines(lengths: list[int]) -> _Layout:
    """Lays the rows out in lines. Each goes into the first line that has room."""
    width = max(lengths) + -max(lengths) % ROUND_WIDTH
    filled: list[int] = []
    starts = []
    for length in lengths:
        line = next((line for line, used in enumerate(filled) if used + length <= width), len(filled))
        if line == len(filled):
            filled.append(0)
        starts.append(line * width + filled[line])
        filled[line] += length
    return _Layout(lengths, starts, len(filled), width)


def _attend(
    lines: _Layout, mask: Any, module: Any, query: Any, key: Any, value: Any, _: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    query, key, value = (lines.lay_out(each.transpose(1, 2)).transpose(1, 2) for each in (query, key, value))
    mixed = scaled_dot_product_attention(query, key, value, mask, options["dropout"], scale=options["scaling"])
    return lines.tokens_of(mixed.transpose(1, 2)), None
