"""Chooses the kernels that a step runs on, and how a micro-batch's rows meet in attention."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from htctune.trainer.micro_batches import Budget
from htctune.trainer.speed import cpu, flat, gpu, packing


def for_micro_batches(args: Any) -> AbstractContextManager:
    return for_plain_batches(args) if args.device.type == "cuda" else cpu.quick_kernels()


def for_plain_batches(args: Any) -> AbstractContextManager:
    """Chooses the kernels for the user's hooks. On a CPU, those are torch's own."""
    if args.device.type != "cuda":
        return nullcontext()
    return gpu.quick_attention(torch.cuda.get_device_capability(args.device), args.bf16 or args.fp16)


@contextmanager
def attention(model: Any, args: Any, budget: Budget, lengths: list[int], is_training: bool) -> Iterator[None]:
    """Chooses the form of attention for one micro-batch, whose rows have these lengths."""
    trains_in_bf16 = is_training and args.bf16
    with ExitStack() as changes:
        if max(lengths) <= budget.flat_width:
            changes.enter_context(flat.flattened(model, lengths))
        elif max(lengths) <= budget.packed_width:
            changes.enter_context(packing.packed(model, lengths, trains_in_bf16))
        elif not args.use_cpu:
            changes.enter_context(gpu.masks_unread())
        yield
