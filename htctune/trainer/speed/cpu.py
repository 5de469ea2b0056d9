"""Replaces the two CPU kernels that, besides matrix products, take the time of training: dropout and softmax."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def keep_kernels(count: int) -> None:
    """Limits oneDNN's cache. It keeps half a megabyte of code for each shape of product, and there are many."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(count))


@contextmanager
def quick_kernels() -> Iterator[None]:
    """Replaces torch's kernels inside the block, since no model has a hook for them."""
    was_allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    library = torch.library.Library("aten", "IMPL")
    try:
        # Attention with dropout would leave bf16 for fp32. Despite its name, this switch covers the CPU.
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        with warnings.catch_warnings(action="ignore"):  # that a built-in kernel is being replaced
            library.impl("bernoulli_.float", _draw_mask, "CPU", allow_override=True)
            library.impl("_safe_softmax", _attention_softmax, "CPU", allow_override=True)
        yield
    finally:
        library._destroy()
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(was_allowed)


def _attention_softmax(scores: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Gives zeros for a row that is wholly masked, as torch's own kernel does with three more passes."""
    weights = scores.softmax(dim, dtype=dtype)
    if weights.select(dim, 0).isnan().any():
        weights.masked_fill_(scores.isneginf().all(dim, keepdim=True), 0)
    return weights


def _draw_mask(mask: torch.Tensor, p: float = 0.5, *, generator: Any = None) -> torch.Tensor:
    """Draws dropout's mask from 16 random bits an element. torch's own kernel draws a double for each."""
    seed = int(torch.randint(2**62, (), generator=generator))
    bits = np.random.SFC64(seed).random_raw((mask.numel() + 3) // 4).view(np.uint16)[: mask.numel()]
    return mask.copy_(torch.from_numpy((bits < round(p * 2**16)).view(np.uint8)).view(mask.shape))
