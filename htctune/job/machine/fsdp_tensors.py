"""Moves between whole tensors and shards, the part of each that one process holds under --fsdp."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from htctune.job.machine import ranks


def is_sharded(model: Any) -> bool:
    return isinstance(model, FSDPModule)


def drop_whole_copies(model: Any) -> None:
    """Drops the whole copies of some weights that the model shows in place of their shards after an evaluation."""
    if is_sharded(model):
        model.reshard()


def split_like(tensor: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Shards `whole`, which every process has, in the same way as `tensor`."""
    if not isinstance(tensor, DTensor):
        return whole
    return distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)


def joined(tensor: torch.Tensor) -> torch.Tensor:
    """Joins a tensor's shards. Every process must call this, since each adds its own."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def joined_on_main(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Joins the tensors in the first process's host memory, and gives the others nothing. A GPU holds one at a time."""
    kept = {}
    for name, tensor in tensors.items():
        whole = joined(tensor.detach())
        if ranks.is_main():
            kept[name] = whole.cpu()
    return kept


@contextmanager
def whole_on_main(model: torch.nn.Module) -> Iterator[None]:
    """Gives the first process a plain model on the CPU inside the block, which it can save and run on its own."""
    with ExitStack() as changes:
        if is_sharded(model):
            drop_whole_copies(model)
            _swap_tensors(model, changes)
            for module in filter(is_sharded, list(model.modules())):
                _turn_fsdp_off(module, changes)
        yield


def _swap_tensors(model: torch.nn.Module, changes: ExitStack) -> None:
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    successors = {
        id(tensors[name]): _as_kind_of(tensors[name], whole) for name, whole in joined_on_main(tensors).items()
    }
    for module in model.modules() if successors else []:
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in own:
            _set(module, name, successors[id(tensor)], changes)  # by identity, so that tied weights stay tied


def _as_kind_of(tensor: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else whole


def _turn_fsdp_off(module: torch.nn.Module, changes: ExitStack) -> None:
    """Undoes `fully_shard`, which has added two hooks and put a class in front of the module's own.

    torch has no call for this.
    """
    for kind in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = getattr(module, kind).items()
        others = OrderedDict((key, hook) for key, hook in hooks if ".distributed." not in hook.__module__)
        _set(module, kind, others, changes)
    _set(module, "__class__", type(module).__bases__[-1], changes)


def _set(module: torch.nn.Module, name: str, value: Any, changes: ExitStack) -> None:
    changes.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, value)
