"""Lets the CPU's autocast stand in for CUDA's, with the main rule in which they differ."""

import torch
from torch.overrides import TorchFunctionMode

# CUDA's autocast runs these in fp32. The CPU's leaves them in the type of their input.
IN_FP32 = set("layer_norm softmax log_softmax softplus pow __pow__ rsqrt exp log sum cumsum norm".split())
_is_enabled, _dtype = torch.is_autocast_enabled, torch.get_autocast_dtype


def install():
    initialize = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: initialize(self, "cpu", *args, **kwargs)
    torch.is_autocast_enabled = lambda *_: _is_enabled("cpu")
    torch.get_autocast_dtype = lambda *_: _dtype("cpu")
    CudaRules().__enter__()


class CudaRules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in IN_FP32 and _is_enabled("cpu") and not kwargs.get("dtype"):
            args, kwargs = map(_in_fp32, args), {name: _in_fp32(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _in_fp32(value):
    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value
