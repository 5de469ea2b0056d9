"""Removes what, besides matrix products, takes the time of training on a CPU."""

import ctypes
import os
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
SHORT_ROW = 512


@cache  # the library must stay alive, and can be registered only once
def speed_up_cpu() -> torch.library.Library:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # glibc hands each large tensor back to the kernel, which must then clear fresh pages for the next.
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)

    # oneDNN keeps half a megabyte of code for each shape of bf16 product, and pieces come in many shapes.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

    # Attention with dropout would leave bf16 for fp32. Despite its name, this switch covers the CPU.
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a built-in kernel is being replaced
        library.impl("bernoulli_.float", _draw_mask, "CPU")
        library.impl("_safe_softmax", _attention_softmax, "CPU")
    return library


def touch_only_used_embeddings(model: torch.nn.Module) -> None:
    """Each piece would fill a gradient the size of the vocabulary. Now it adds its few rows to the step's one."""

    def make_gradient(table: Any, _: Any) -> None:
        if table.weight.grad is None and table.weight.requires_grad and torch.is_grad_enabled():
            table.weight.grad = torch.zeros_like(table.weight)  # dense, as the optimizer needs it

    tables = [part for part in model.modules() if isinstance(part, torch.nn.Embedding) and part.weight.requires_grad]
    if tables:
        vocabulary = max(tables, key=lambda table: table.num_embeddings)
        vocabulary.sparse = True
        vocabulary.register_forward_pre_hook(make_gradient)


def attention_for(width: int) -> AbstractContextManager:
    """In bf16, the fused kernel's backward pass is slow. Only long rows need the memory that it saves."""
    return sdpa_kernel(SDPBackend.MATH) if width <= SHORT_ROW else nullcontext()


def _attention_softmax(scores: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A row that is wholly masked must give zeros. torch's own kernel makes three more passes to find one."""
    weights = scores.softmax(dim, dtype=dtype)
    if weights.select(dim, 0).isnan().any():
        weights.masked_fill_(scores.isneginf().all(dim, keepdim=True), 0)
    return weights


def _draw_mask(mask: torch.Tensor, p: float = 0.5, *, generator: Any = None) -> torch.Tensor:
    """Dropout's mask from 16 random bits an element. torch's own kernel draws a double for each."""
    seed = int(torch.randint(2**62, (), generator=generator))
    bits = np.random.SFC64(seed).random_raw((mask.numel() + 3) // 4).view(np.uint16)[: mask.numel()]
    return mask.copy_(torch.from_numpy((bits < round(p * 2**16)).view(np.uint8)).view(mask.shape))
