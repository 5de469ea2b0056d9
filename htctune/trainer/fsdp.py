"""--fsdp: deals a model's weights out to the job's processes, with torch's FSDP2.

Each block of layers is put together just before it is used, and dropped afterwards. Gradients and the optimizer's
state follow the weights. So every process has to take part in every pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from htctune.data.rows import Encoded
from htctune.errors import UserError, first_line, is_out_of_gpu_memory
from htctune.job.machine import allocator, ranks
from htctune.job.machine.fsdp_tensors import is_sharded, split_like
from htctune.log import log
from htctune.settings import Settings
from htctune.trainer.memory import Memory
from htctune.trainer.micro_batches import length, split_into_micro_batches
from htctune.trainer.task_loss import Backward, TaskLoss

T = TypeVar("T")


def is_wanted(settings: Settings) -> bool:
    return bool(settings.fsdp) and ranks.count() > 1


def shard(model: Any, args: Any, optimizer: Any = None) -> None:
    """Shards in place, and one block at a time, so that no process ever holds the whole model in fp32."""
    if is_sharded(model):  # another trainer has had it
        return
    if optimizer:  # it would go on changing weights that the model no longer has
        raise UserError("With --fsdp, an optimizer must be made from the shards. Give optimizer_cls_and_kwargs.")
    allocator.hand_memory_back()
    mesh = init_device_mesh(args.device.type, (ranks.count(),))
    precision = torch.bfloat16 if args.bf16 else torch.float32
    frozen = precision if hasattr(model, "peft_config") else torch.float32  # an adapter's base is not delivered
    # Blocks travel in half precision. Left to autocast, its copy of every block would stay until the backward pass.
    policy = MixedPrecisionPolicy(param_dtype=precision, reduce_dtype=torch.float32)
    try:
        for block in _blocks(model):
            _make_ready(block, frozen)
            fully_shard(block, mesh=mesh, mp_policy=policy)
        _make_ready(model, frozen)
        fully_shard(model, mesh=mesh, reshard_after_forward=False)  # output_head.py uses its output layer afterwards
    except (ValueError, NotImplementedError) as error:
        raise UserError(f"This model cannot be sharded: {first_line(error)} Leave --fsdp out.") from None
    log.info(f"The model, its gradients and its optimizer are sharded over {ranks.count()} processes.")


def _blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, torch.nn.ModuleList) else _blocks(child)


def _make_ready(module: torch.nn.Module, frozen: torch.dtype) -> None:
    module.register_forward_hook(_copy_views)
    for weight in module.parameters():
        if not isinstance(weight, DTensor):
            weight.data = weight.data.to(torch.float32 if weight.requires_grad else frozen)


def _copy_views(_: Any, __: Any, output: Any) -> Any:
    """Copies views among the outputs. FSDP hooks into those, and a view that is changed in place loses its hook."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.clone() if tensor._is_view() else tensor, output)


@contextmanager
def head_made_whole(model: Any) -> Iterator[None]:
    """Unshards the weights outside the model's blocks for a `with` statement. What is written to them is kept."""
    if not is_sharded(model):
        yield
        return
    shards = dict(model.named_parameters())
    model.unshard()
    yield
    for name, weight in model.named_parameters():
        if not isinstance(weight, DTensor):
            shards[name].detach().copy_(split_like(shards[name], weight.detach()))
    model.reshard()


def lend_shards(task: TaskLoss, row: Encoded, backward: Backward | None) -> None:
    """Makes a pass that counts for nothing, in a process that has no rows left while others need its shards."""
    if backward:
        task.loss([row], lambda loss: backward(0 * loss))
    else:
        task.evaluate([row])


class ShardedMemory(Memory):
    """A process cannot redo a step on its own, so room is made beforehand."""

    def micro_batches(self, rows: list[Encoded]) -> Iterator[list[Encoded]]:
        """Gives each process the same number of micro-batches. One that has run out of rows gets empty ones."""
        is_too_long = not self.token_budget and max(map(length, rows), default=0) > self.budget.tokens
        (needs_room,) = ranks.highest(is_too_long)
        if needs_room and self._can_checkpoint_activations():
            self._checkpoint_activations()
            self.budget = self._full_budget()
            log.info("A row might not fit. Going on with activation checkpointing, which is slower.")
        own = split_into_micro_batches(rows, self.budget)
        (most,) = ranks.highest(len(own))
        yield from own
        yield from ([] for _ in range(most - len(own)))

    def retrying(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except RuntimeError as error:
            if not is_out_of_gpu_memory(error):
                raise
            raise UserError(
                "A micro-batch does not fit beside this GPU's shards. Submit again with more gpus=, with a larger "
                "gpu_memory=, or with --gradient_checkpointing."
            ) from None
