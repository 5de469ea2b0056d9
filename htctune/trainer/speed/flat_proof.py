"""Tests flat micro-batches on the job's own GPU and model, before they are trusted.

The kernel is tested alone, where rounding is small and a leak between rows is large. Through a whole model, no limit
tells the two apart: bf16 can change one model's gradient by more than a leak changes another's.
"""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from htctune.errors import first_line
from htctune.log import log
from htctune.models.precision import autocast_dtype
from htctune.models.stock import unwrapped
from htctune.trainer.speed import flat

LENGTHS = [23, 9, 16, 2]
# As fractions of the plain result. In bf16, rounding gives about 0.3% in the kernel, and a few percent in a deep model.
KERNEL_TOLERANCE, MODEL_TOLERANCE = 0.03, 0.15

Autocast = Callable[[], AbstractContextManager]


def can_run_flat(args: Any) -> bool:
    """Tells whether the device and the settings allow flat micro-batches.

    Flash attention needs a GPU of capability 8.0, and half precision. NEFTune's noise depends on the padding.
    """
    is_recent = args.device.type == "cuda" and torch.cuda.get_device_capability(args.device) >= (8, 0)
    return is_recent and (args.bf16 or args.fp16) and not args.neftune_noise_alpha


def proven_longest_row(model: Any, autocast: Autocast) -> int:
    """Returns `flat.longest_row`, or 0 if flat micro-batches differ from padded ones in a test."""
    longest = flat.longest_row(model)
    if not longest:
        return 0
    try:
        kernel_error = _kernel_error(model, autocast)
        error = _model_error(model, [min(length, longest) for length in LENGTHS], autocast)
    except (RuntimeError, TypeError) as cause:
        return _stay_padded(first_line(cause))
    if not kernel_error <= KERNEL_TOLERANCE:
        return _stay_padded(f"flash attention is off by {kernel_error:.0%}")
    if not error <= MODEL_TOLERANCE:
        return _stay_padded(f"the model's output is off by {error:.0%}")
    log.info(f"Micro-batches are flat, with no padding. In a test here, they differ from padded ones by {error:.1%}.")
    return longest


def _stay_padded(reason: str) -> int:
    log.warning(f"Micro-batches stay padded, which is slower. Flat ones have failed their test here: {reason}")
    return 0


def _kernel_error(model: Any, autocast: Autocast) -> float:
    """Compares flash attention and its gradients with attention in fp32, on random heads of this model's shape."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    is_causal, bounds = config.model_type in flat.DECODERS, [0, *itertools.accumulate(LENGTHS)]
    with autocast():
        dtype = autocast_dtype(model.device)
    *inputs, upstream = (
        torch.randn(sum(LENGTHS), count, size, generator=generator).to(dtype)
        for count in (heads, key_heads, key_heads, heads)
    )

    def by_flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        on_device = torch.tensor(bounds, dtype=torch.int32, device=model.device)
        return flat.within_rows(query, key, value, on_device, max(LENGTHS), 0.0, is_causal, size**-0.5)

    def row_by_row(*tensors: torch.Tensor) -> torch.Tensor:
        rows = zip(*(tensor.transpose(0, 1).split(LENGTHS, dim=1) for tensor in tensors), strict=True)
        outputs = [scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True) for q, k, v in rows]
        return torch.cat(outputs, dim=1).transpose(0, 1)

    def results(attend: Callable[..., torch.Tensor], device: Any, dtype: torch.dtype) -> list[torch.Tensor]:
        leaves = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in inputs]
        output = attend(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output))]

    errors = map(_error, results(by_flash, model.device, dtype), results(row_by_row, "cpu", torch.float32))
    return torch.stack(list(errors)).max().item()


@torch.no_grad()
def _model_error(model: Any, lengths: list[int], autocast: Autocast) -> float:
    """Compares the last layer's output with that of a padded batch. That shows wrong positions or a wrong mask."""
    body, generator = unwrapped(model).base_model, torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (len(lengths), max(lengths)), generator=generator).to(model.device)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(ids)

    def output(way: AbstractContextManager) -> torch.Tensor:
        with way, autocast():
            return body(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state[mask > 0]

    was_training = model.training
    model.eval()  # no dropout
    try:
        return _error(output(flat.flattened(model, lengths)), output(nullcontext())).item()
    finally:
        model.train(was_training)


def _error(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    found, expected = found.float().cpu(), expected.float().cpu()
    return (found - expected).norm() / expected.norm()
