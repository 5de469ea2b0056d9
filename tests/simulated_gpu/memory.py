"""Knows which tensors are on the GPU, counts their bytes, and runs out of memory."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

usage = SimpleNamespace(limit=0, used=0)
_destinations = []  # of the results that are being made: True for the GPU


def install(limit):
    usage.limit = limit
    ResultsFollowInputs().__enter__()


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def storage_of(tensor):
    """The mark is on the storage, so that all views of a tensor have it. Sparse and packed tensors have none."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else None


def is_on_gpu(tensor):
    return hasattr(storage_of(tensor), "is_on_gpu")


def allocate(tensor):
    storage = storage_of(tensor)
    if storage is None or hasattr(storage, "is_on_gpu") or storage.device.type == "meta":
        return
    size = storage.nbytes()
    if usage.used + size > usage.limit:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes beside {usage.used}.")
    storage.is_on_gpu = True
    usage.used += size
    weakref.finalize(storage, _free, size).atexit = False


def _free(size):
    usage.used -= size


@contextmanager
def making_results(on_gpu):
    """Inside the block, results go there, wherever their inputs are."""
    _destinations.append(on_gpu)
    try:
        yield
    finally:
        _destinations.pop()


class ResultsFollowInputs(TorchDispatchMode):
    """Sees every operator, also those of the backward pass."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        inputs = [storage_of(tensor) for tensor in tensors_in([*args, *kwargs.values()])]
        if _destinations[-1] if _destinations else any(hasattr(storage, "is_on_gpu") for storage in inputs):
            for tensor in tensors_in([result]):
                if storage_of(tensor) not in inputs:  # a view, or what was changed in place, stays where it is
                    allocate(tensor)
        return result
