"""Moves tensors to the GPU and back, says where they are, and refuses to mix devices."""

import torch
from torch.overrides import TorchFunctionMode

from tests.simulated_gpu import memory
from tests.simulated_gpu.autocast import CudaRules
from tests.simulated_gpu.memory import is_on_gpu, tensors_in

CPU = torch.device("cpu")
# These copy between devices, or look at another tensor's shape or type and not at its values.
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "backward", "grad"}
INDEXING = {"__getitem__", "__setitem__"}  # a tensor on the GPU takes indices from the CPU


def install():
    Placement().__enter__()
    _keep_modes_in_the_backward_pass()
    _group_by_simulated_device()
    # Activation checkpointing would save CUDA's random state, and compare devices where no mode can answer.
    torch.utils.checkpoint.get_device_states = lambda *_: ([], [])
    torch.utils.checkpoint._allowed_determinism_checks_to_fns["default"] = lambda each: (each.shape, each.dtype)


def gpu():
    return torch.device("cuda", torch.cuda.current_device())


class Placement(TorchFunctionMode):
    """Sees every call of a torch function or of a tensor's method from Python."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return _attribute(function, args[0])
        if name in METHODS:
            return METHODS[name](*args, **kwargs)
        if name == "_parse_to" or function is torch.device:
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        device = kwargs.get("device")
        if device is None and name == "new_tensor":
            device = _device_of(args[0])
        if device is not None and str(device) != "meta":
            return _create(function, args, kwargs, _is_gpu(device))
        _require_one_device(name, args, kwargs)
        return function(*args, **kwargs)


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cuda", "is_cpu") and is_on_gpu(tensor):
        return {"device": gpu(), "is_cuda": True, "is_cpu": False}[name]
    return getter(tensor)


def _device_of(tensor):
    return gpu() if is_on_gpu(tensor) else tensor.device


def _is_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def _create(function, args, kwargs, on_gpu):
    """For a function that was given a `device`, such as torch.zeros."""
    with memory.making_results(on_gpu):
        tensor = function(*args, **kwargs | {"device": CPU})
    return _moved(tensor, on_gpu)  # torch.tensor and torch.as_tensor may call no operator that makes a new one


def _require_one_device(name, args, kwargs):
    tensors = list(tensors_in([*args, *kwargs.values()]))
    if len(tensors) < 2 or name in MAY_MIX or (name in INDEXING and is_on_gpu(tensors[0])):
        return
    on_cpu = [tensor for tensor in tensors if not is_on_gpu(tensor)]
    # A lone number may be anywhere.
    if len(on_cpu) < len(tensors) and any(each.dim() and each.numel() and not each.is_meta for each in on_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda and cpu.")


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, to_gpu):
        context.to_gpu = to_gpu
        with memory.making_results(to_gpu):
            return tensor.detach().clone()

    @staticmethod
    def backward(context, gradient):
        return _moved(gradient, not context.to_gpu), None


def _moved(tensor, to_gpu):
    with torch._C.DisableTorchFunction():
        return tensor if is_on_gpu(tensor) == to_gpu else _Move.apply(tensor, to_gpu)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = _device_of(args[0]), args[0].dtype
    args = [gpu() if type(arg) is int else arg for arg in args]
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if tensor.is_meta or str(device) == "meta":
        return torch._C.TensorBase.to(tensor, device=device, dtype=dtype)
    # As in torch, the cast is done on the CPU's side, so the GPU never holds the tensor in both types.
    if device is not None and not _is_gpu(device):
        tensor = _moved(tensor, False)
    tensor = torch._C.TensorBase.to(tensor, dtype=dtype or tensor.dtype, copy=copy)
    return _moved(tensor, True) if _is_gpu(device) else tensor


def _numpy(tensor, *, force=False):
    if is_on_gpu(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return torch._C.TensorBase.numpy(tensor, force=force)


METHODS = {
    "to": _to,
    "type_as": _to,
    "cpu": lambda tensor: _moved(tensor, False),
    "cuda": lambda tensor, *_, **__: _moved(tensor, True),
    "pin_memory": lambda tensor, *_: tensor,
    "get_device": lambda tensor: gpu().index if is_on_gpu(tensor) else -1,
    "numpy": _numpy,
    "__array__": lambda tensor, dtype=None: _numpy(tensor).astype(dtype or _numpy(tensor).dtype, copy=False),
}


def _keep_modes_in_the_backward_pass():
    """A mode is off inside the call that it handles, and activation checkpointing runs layers inside `backward`."""
    run_backward = torch.autograd._engine_run_backward

    def with_modes(*args, **kwargs):
        with Placement(), CudaRules():
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = with_modes


def _group_by_simulated_device():
    """The optimizers and the clipping sort tensors by their device in C++, where all are on the CPU."""
    group = torch._C._group_tensors_by_device_and_dtype

    def grouped(*args):
        return {(_device_of(found[0][0][0]), dtype): found for (_, dtype), found in group(*args).items()}

    torch._C._group_tensors_by_device_and_dtype = grouped
