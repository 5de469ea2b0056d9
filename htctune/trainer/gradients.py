"""Adds up the gradients of a job's processes."""

from collections.abc import Iterator

import torch

BUCKET_BYTES = 32_000_000  # each transfer has a fixed cost, and a bucket is a copy that needs room


def add_up_gradients(model: torch.nn.Module) -> None:
    """Adds up the processes' gradients, once a step.

    DDP's hooks cannot: processes run different numbers of micro-batches, and may redo them.
    """
    for bucket in _buckets(model):
        if len(bucket) == 1:
            torch.distributed.all_reduce(bucket[0])
            continue
        joined = torch.cat([gradient.flatten() for gradient in bucket])
        torch.distributed.all_reduce(joined)
        for gradient, part in zip(bucket, joined.split([gradient.numel() for gradient in bucket]), strict=True):
            gradient.copy_(part.view_as(gradient))


def _buckets(model: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    filled = 0
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        if parameter.grad is None:  # the last step of an epoch may have fewer rows than there are GPUs
            parameter.grad = torch.zeros_like(parameter)
        if bucket and filled + parameter.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, filled = [], 0
        bucket.append(parameter.grad)
        filled += parameter.nbytes
    yield bucket
