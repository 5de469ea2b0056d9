"""The parts of a checkpoint that each process writes its shards to, by torch.distributed.checkpoint.

Any number of processes can read them, with or without --fsdp.
"""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers.trainer import OPTIMIZER_NAME

from htctune.job.machine import ranks
from htctune.job.machine.fsdp_tensors import split_like
from htctune.resume.weights import changing_tensors, require_same_shapes
from htctune.storage.store import OPTIMIZER_SHARDS, WEIGHT_SHARDS


def save(model: torch.nn.Module, optimizer: Any, folder: Path) -> None:
    """Writes the shards of the weights and of the optimizer.

    Every process must call this. The optimizer may be None.
    """
    _write(changing_tensors(model), folder / WEIGHT_SHARDS)
    if optimizer is None:
        return
    state = optimizer.state_dict()
    shards: dict[str, torch.Tensor] = {}
    for index, own in state["state"].items():
        shards |= {f"{index}.{name}": value for name, value in own.items() if isinstance(value, DTensor)}
        state["state"][index] = {name: value for name, value in own.items() if not isinstance(value, DTensor)}
    _write(shards, folder / OPTIMIZER_SHARDS)
    if ranks.is_main():
        torch.save(state, folder / OPTIMIZER_NAME)  # what is left: its settings, and its count of steps


def load_weights(model: torch.nn.Module, folder: Path) -> None:
    tensors = changing_tensors(model)
    require_same_shapes(_shapes_in(folder / WEIGHT_SHARDS), tensors)
    _read(tensors, folder / WEIGHT_SHARDS)


def load_optimizer(optimizer: Any, folder: Path) -> None:
    """Loads the optimizer's state. Even from a checkpoint without shards, each process keeps only its own part."""
    state = torch.load(folder / OPTIMIZER_NAME, map_location="cpu", mmap=True, weights_only=True)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for index, own in state["state"].items():
        for name, value in own.items():
            if getattr(value, "shape", None) == weights[index].shape:
                own[name] = split_like(weights[index], value)

    if (folder / OPTIMIZER_SHARDS).exists():
        shards = {}
        for key in _shapes_in(folder / OPTIMIZER_SHARDS):
            index, name = key.split(".")
            shards[key] = state["state"][int(index)][name] = torch.empty_like(weights[int(index)])
        _read(shards, folder / OPTIMIZER_SHARDS)
    optimizer.load_state_dict(state)


def _write(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    from torch.distributed import checkpoint  # which takes a while, and most jobs do without

    try:
        checkpoint.save(tensors, storage_writer=checkpoint.FileSystemWriter(folder, sync_files=False))
    except checkpoint.CheckpointException as error:  # in every process, whichever had the full disk
        cause, _ = next(iter(error.failures.values()))
        raise OSError(str(cause.__context__ or cause)) from None


def _read(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    from torch.distributed import checkpoint

    with warnings.catch_warnings(action="ignore"):  # that each process reads on its own
        checkpoint.load(tensors, checkpoint_id=folder, no_dist=True)


def _shapes_in(folder: Path) -> dict[str, tuple[int, ...]]:
    from torch.distributed import checkpoint

    contents: Any = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {name: tuple(entry.size) for name, entry in contents.items()}
