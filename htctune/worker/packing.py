"""Lays short rows end to end inside an encoder, so that on a CPU a whole step is one micro-batch with little padding.

Each token attends only to its own row, so the result is that of the padded batch.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

# In these, a token's position enters with its embedding, and nothing in the encoder depends on it.
FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert", "electra")
MAX_WIDTH = 128  # beside a longer row, the short ones would pay too much for attention
LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes")
EXTRA_WIDTH = 16  # lines a little wider than the longest row often leave fewer gaps


def is_stock(model: Any) -> bool:
    """A layer of the user's own may rely on the batch's shape."""
    return all(type(part).__module__.partition(".")[0] in LIBRARIES for part in model.modules())


def unwrapped(model: Any) -> Any:
    """The model inside peft's wrapper, if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def can_pack(model: Any) -> bool:
    return is_stock(model) and model.config.model_type in FAMILIES and not getattr(model.config, "is_decoder", False)


@contextmanager
def packed(model: Any, lengths: list[int], stays_in_bf16: bool = False) -> Iterator[None]:
    """For one micro-batch, whose rows have these lengths.

    Autocast alone would go back to fp32 after each product, and round again for the next.
    """
    base = unwrapped(model)
    encoder, longest, width = base.base_model.encoder, max(lengths), _tightest_width(lengths)
    places, lines = _places(lengths, width)
    starts = torch.tensor(places)
    rows, positions = (torch.arange(longest) < torch.tensor(lengths)[:, None]).nonzero(as_tuple=True)
    when_padded, when_packed = rows * longest + positions, starts[rows] + positions  # each token's place
    owners = torch.full((lines * width,), -1).index_copy(0, when_packed, rows).view(lines, 1, width)

    def pack(_: Any, args: tuple) -> torch.Tensor:
        return _moved(args[0], when_padded, when_packed, lines, width)

    def keep_rows_apart(_: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        states = args[0].bfloat16() if stays_in_bf16 else args[0]
        is_foreign = owners[..., None] != owners[..., None, :]
        mask = states.new_zeros(is_foreign.shape).masked_fill(is_foreign, -torch.inf)
        return (states, *args[1:]), kwargs | {"attention_mask": mask}

    def unpack(_: Any, __: Any, output: Any) -> None:
        output.last_hidden_state = _moved(output.last_hidden_state, when_packed, when_padded, len(lengths), longest)

    def keep_first_tokens(_: Any, args: tuple) -> tuple:
        return tuple(states.flatten(0, 1)[starts, None] for states in args)

    if type(base).__name__.endswith("ForSequenceClassification"):
        # Its head reads each row's first token alone, so the others have done their work after the last attention.
        way_back = encoder.layer[-1].attention.output.register_forward_pre_hook(keep_first_tokens)
    else:
        way_back = encoder.register_forward_hook(unpack)
    way_in = base.base_model.embeddings.LayerNorm.register_forward_pre_hook(pack)  # each token has its position by then
    with way_in, way_back, encoder.register_forward_pre_hook(keep_rows_apart, with_kwargs=True):
        yield


def first_tokens_alone(model: Any) -> AbstractContextManager:
    """That saving at the last attention, for rows that are not packed."""
    if not type(model).__name__.endswith("ForSequenceClassification"):
        return nullcontext()
    last = model.base_model.encoder.layer[-1].attention.output
    return last.register_forward_pre_hook(lambda _, args: tuple(states[:, :1] for states in args))


def _tightest_width(lengths: list[int]) -> int:
    widths = range(max(lengths), max(lengths) + EXTRA_WIDTH)
    return min(widths, key=lambda width: width * _places(lengths, width)[1])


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


def _moved(states: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor, lines: int, width: int) -> torch.Tensor:
    """That many lines of zeros, with tokens from `states`. Both kinds of place count through all the lines."""
    size = states.shape[-1]
    tokens = states.flatten(0, 1).index_select(0, sources)
    return states.new_zeros(lines * width, size).index_copy(0, targets, tokens).view(lines, width, size)
