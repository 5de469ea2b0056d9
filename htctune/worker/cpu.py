"""Removes what, besides matrix products, takes the time of training and predicting on a CPU."""

import ctypes
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
SHORT_ROW, VERY_SHORT_ROW = 512, 96
PACKED_WIDTH = 32  # narrower layers gain nothing
# Intel's matrix unit is quick, but oneDNN needs some 10 ms to write its code for each new shape of product.
HAS_AMX = torch.cpu._is_amx_tile_supported()


def tune_allocators(saves_memory: bool = False) -> None:
    """These settings are the C libraries' and cannot be taken back. They change no result."""
    if saves_memory:
        hand_memory_back()
    else:
        # glibc hands each large tensor back to the kernel, which must then clear fresh pages for the next.
        _set_malloc(M_MMAP_MAX, 0)
        _set_malloc(M_TRIM_THRESHOLD, 2**31 - 1)
    keep_kernels(320 if HAS_AMX else 64)


def hand_memory_back() -> None:
    """Weights that are unpacked or put together for a moment would leave holes as large as the whole model."""
    _set_malloc(M_MMAP_THRESHOLD, 2**20)


def _set_malloc(option: int, value: int) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(option, value)


def keep_kernels(count: int) -> None:
    """oneDNN keeps half a megabyte of code for each shape of product, and batches come in many shapes."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(count))


@contextmanager
def quick_kernels() -> Iterator[None]:
    """Inside the block, a few of torch's kernels are ours. No model has a hook for them, so they replace torch's."""
    could_round = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    library = torch.library.Library("aten", "IMPL")
    try:
        # Attention with dropout would leave bf16 for fp32. Despite its name, this switch covers the CPU.
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        with warnings.catch_warnings(action="ignore"):  # that a built-in kernel is being replaced
            library.impl("bernoulli_.float", _draw_mask, "CPU", allow_override=True)
            library.impl("_safe_softmax", _attention_softmax, "CPU", allow_override=True)
            if HAS_AMX:
                library.impl("linear", _linear_in_few_shapes, "AutogradCPU", allow_override=True)
        yield
    finally:
        library._destroy()
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(could_round)


@contextmanager
def sparse_embeddings(model: torch.nn.Module) -> Iterator[None]:
    """Each micro-batch would fill a gradient the size of the vocabulary. Here it adds its few rows to the step's."""

    def make_gradient(table: Any, _: Any) -> None:
        if table.weight.grad is None and torch.is_grad_enabled():
            table.weight.grad = torch.zeros_like(table.weight)  # dense, as the optimizer needs it

    tables = [part for part in model.modules() if isinstance(part, torch.nn.Embedding) and part.weight.requires_grad]
    if not tables:
        yield
        return
    vocabulary = max(tables, key=lambda table: table.num_embeddings)
    with ExitStack() as changes:
        for table in tables:
            if table.weight is vocabulary.weight:  # an encoder and its decoder have a table each
                changes.callback(setattr, table, "sparse", table.sparse)
                changes.enter_context(table.register_forward_pre_hook(make_gradient))
                table.sparse = True
        yield


@contextmanager
def weights_rounded_once() -> Iterator[None]:
    """Autocast keeps its bf16 copies of the weights until its outermost block ends, which this one stands in for."""
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        if not torch.autocast_decrement_nesting():
            torch.clear_autocast_cache()


@contextmanager
def attention_for(width: int) -> Iterator[None]:
    """In bf16, the fused kernel's backward pass is slow. Only long rows need the memory that it saves."""
    could_round = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    if HAS_AMX and width <= VERY_SHORT_ROW:  # fp32 is done before the code for this shape would be written
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
    try:
        with sdpa_kernel(SDPBackend.MATH) if width <= SHORT_ROW else nullcontext():
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(could_round)


def pack_weights(model: torch.nn.Module) -> None:
    """For a model that no longer learns. oneDNN would lay a layer's weights out anew for each product."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and min(layer.weight.shape) >= PACKED_WIDTH:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), None)
            layer.forward = partial(_packed_linear, packed, layer.bias)  # type: ignore[method-assign]


def _packed_linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _linear_in_few_shapes(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """In bf16, adds rows of zeros up to a round number, so that the same shapes come again."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    count = len(rows)
    spare = -count % (32 if count <= 256 else 64) if rows.dtype == torch.bfloat16 else 0
    if spare:
        rows = torch.cat([rows, rows.new_zeros(spare, rows.shape[1])])
    outputs = rows.mm(weight.T) if bias is None else bias.addmm(rows, weight.T)
    return outputs[:count].view(*inputs.shape[:-1], len(weight))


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
