"""A model's changing tensors, under the names that they have in memory.

Trainer saves them under the names that the base model had on disk, and silently skips on resume those that
differ, such as all the LayerNorm weights of bert-base-cased.
"""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from htctune.errors import UserError
from htctune.job.machine import fsdp_tensors, ranks
from htctune.log import log


def changing_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns the weights and buffers that a checkpoint has to hold.

    Tied weights appear once. An adapter's frozen base is left out, since the run pins it.
    """
    fsdp_tensors.drop_whole_copies(model)
    has_adapter = bool(getattr(model, "peft_config", None))
    tensors = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad or not has_adapter}
    persistent = model.state_dict().keys()
    return tensors | {name: buffer for name, buffer in model.named_buffers() if name in persistent}


class BestWeights:
    """The best weights so far. They are kept in a file, and in memory only while the disk is full."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unwritten: dict[str, torch.Tensor] = {}

    def keep(self, model: torch.nn.Module) -> None:
        """Keeps the model's weights as the best so far.

        Every process must call this, since the first may need the others' shards.
        """
        self.unwritten = {}
        tensors = (
            fsdp_tensors.joined_on_main(changing_tensors(model))
            if fsdp_tensors.is_sharded(model)
            else changing_tensors(model)
        )
        if not ranks.is_main():
            return
        try:
            _save_tensors(tensors, self.path)
        except (OSError, SafetensorError) as error:
            log.warning(f"Cannot write the best weights, so they stay in memory for now: {error}")
            self.unwritten = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

    def write(self) -> None:
        """Writes the best weights to their file if they are still in memory, or raises."""
        if self.unwritten:
            _save_tensors(self.unwritten, self.path)
            self.unwritten = {}


def save_weights(model: torch.nn.Module, path: Path) -> None:
    _save_tensors(changing_tensors(model), path)


def _save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)  # a checkpoint that is being copied may hold a link to the old file
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def load_weights(model: torch.nn.Module, path: Path) -> None:
    tensors = changing_tensors(model)
    with safe_open(path, "pt") as file:
        saved = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        require_same_shapes(saved, tensors)
        for name, tensor in tensors.items():
            tensor.copy_(fsdp_tensors.split_like(tensor, file.get_tensor(name)))


def require_same_shapes(saved: dict[str, tuple[int, ...]], tensors: dict[str, torch.Tensor]) -> None:
    if odd := saved.items() ^ {(name, tuple(tensor.shape)) for name, tensor in tensors.items()}:
        raise UserError(
            f"The checkpoint is of another model: {len(odd)} tensors differ, such as {min(odd)[0]}. "
            "Undo the change to the code or libraries, choose a new run name, or add --start_over."
        )


def are_finite(model: torch.nn.Module) -> bool:
    fsdp_tensors.drop_whole_copies(model)
    sums = [p.detach().sum(dtype=torch.float32) for p in model.parameters() if p.requires_grad]
    return bool(fsdp_tensors.joined(torch.stack(sums)).isfinite().all())
