"""Steers a GPU around its slow kernels, and says what to request when it is too small."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import masking_utils
from transformers.integrations import sdpa_attention

from htctune import sizes
from htctune.errors import UserError, is_out_of_gpu_memory
from htctune.job.machine import ranks
from htctune.job.machine.fsdp_tensors import is_sharded
from htctune.models import quantization

TYPICAL_ROW = 512


@contextmanager
def quick_attention(capability: tuple[int, int], half_precision: bool) -> Iterator[None]:
    used_cudnn, shares_keys = torch.backends.cuda.cudnn_sdp_enabled(), sdpa_attention.use_gqa_in_sdpa
    # On recent GPUs torch prefers cuDNN's attention, which takes up to a second to plan for each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Only flash attention can share keys among heads. Without it, torch would keep whole attention matrices.
    if capability < (8, 0) or not half_precision:
        sdpa_attention.use_gqa_in_sdpa = lambda *_, **__: False
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(used_cudnn)
        sdpa_attention.use_gqa_in_sdpa = shares_keys


@contextmanager
def multiplying_in_tf32(is_on: bool) -> Iterator[None]:
    """Turns tf32 on or off, since a Trainer leaves its own choice behind for the whole process."""
    options = torch.backends.cuda.matmul
    usual, options.fp32_precision = options.fp32_precision, "tf32" if is_on else "ieee"
    try:
        yield
    finally:
        options.fp32_precision = usual


@contextmanager
def masks_unread() -> Iterator[None]:
    """Keeps transformers from looking whether a mask has padding or rows are packed. Each look waits for the GPU."""
    names = ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa")
    ours: dict[str, Any] = {name: partial(_if_no_mask, getattr(masking_utils, name)) for name in names}
    ours["find_packed_sequence_indices"] = lambda _: None
    usual = {name: getattr(masking_utils, name) for name in ours}
    vars(masking_utils).update(ours)
    try:
        yield
    finally:
        vars(masking_utils).update(usual)


def _if_no_mask(can_do_without: Callable[..., bool], padding_mask: Any, *args: Any, **kwargs: Any) -> bool:
    return padding_mask is None and can_do_without(None, *args, **kwargs)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies from pinned memory. From ordinary memory, the host would wait until the GPU has done all its work."""
    is_on_its_way = tensor.device.type == "cpu" and device.type == "cuda"
    return (tensor.pin_memory() if is_on_its_way else tensor).to(device, non_blocking=tensor.device.type == "cpu")


def state_bytes(model: Any, half_precision: bool) -> int:
    """Estimates what each GPU holds of the weights, their gradients and the optimizer."""
    trained = model.num_parameters(only_trainable=True)
    frozen = model.num_parameters() - trained
    if is_sharded(model):
        return sizes.sharded_state_bytes(model.config, frozen, trained, half_precision, ranks.count())
    return sizes.training_state_bytes(frozen, trained, half_precision, quantization.count_quantized(model))


def too_small_for(what: str, model: Any, device: torch.device, row_tokens: int) -> UserError:
    is_half = all(p.element_size() <= 2 for p in model.parameters() if not p.requires_grad)
    needed = sizes.gpu_gigabytes_for(
        state_bytes(model, is_half) + sizes.activation_bytes(model.config, row_tokens, is_half)
    )
    if device.type == "cuda":  # the estimate may be what was wrong
        needed = max(needed, round(1.5 * torch.cuda.get_device_properties(device).total_memory / 2**30))
    return UserError(
        f"{what} does not fit this GPU. Submit again with gpu_memory={needed}GB, "
        "or start a run with a lower --max_length or with --lora_rank. docs/large-models.md has more ways."
    )


@contextmanager
def explaining_out_of_memory(model: Any, device: torch.device) -> Iterator[None]:
    """Explains memory that runs out outside the micro-batches, where making them smaller cannot help."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_gpu_memory(error):
            raise
        raise too_small_for("The model with its optimizer", model, device, TYPICAL_ROW) from None
