"""Merges an adapter into a base in 4 bits, and writes plain weights, a few layers at a time.

Quantizing the sum to 4 bits again would undo the training, and merging into the unquantized base would give a model
that
was never trained or scored.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from htctune.models import quantization
from htctune.models.merging import merge

FILE_BYTES = 1_000_000_000  # which is all of the model that is ever held unpacked


def write_merged(adapted: Any, folder: Path) -> None:
    """Writes the merged weights and config.json."""
    adapters = {}
    for name, adapter in list(adapted.named_modules()):
        if isinstance(adapter, LoraLayer) and quantization.is_quantized(layer := adapter.get_base_layer()):
            adapters[layer] = adapter
            adapted.set_submodule(name, layer)
    model = merge(adapted)  # all the rest, such as a head

    persistent = model.state_dict().keys()
    tensors = dict(model.named_parameters()) | {
        name: each for name, each in model.named_buffers() if name in persistent
    }
    makers: dict[str, Callable[[], torch.Tensor]] = {name: tensor.detach for name, tensor in tensors.items()}
    sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
    for name, layer in quantization.quantized_layers(model).items():
        makers[f"{name}.weight"] = partial(_merged_weight, layer, adapters.get(layer))
        sizes[f"{name}.weight"] = layer.in_features * layer.out_features * model.dtype.itemsize
    _write_in_parts(makers, sizes, folder)

    del model.config.quantization_config
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)


@torch.no_grad()
def _merged_weight(layer: Any, adapter: Any) -> torch.Tensor:
    weight = quantization.unpacked(layer)
    if adapter:
        weight = (weight + adapter.get_delta_weight("default")).to(weight.dtype)
    return weight.T if layer.source_cls is Conv1D else weight  # GPT-2 keeps its weights the other way round


def _write_in_parts(makers: dict[str, Callable[[], torch.Tensor]], sizes: dict[str, int], folder: Path) -> None:
    parts = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=FILE_BYTES
    )
    for file, names in parts.filename_to_tensors.items():
        save_file({name: makers[name]().contiguous().cpu() for name in names}, folder / file, {"format": "pt"})
    if parts.is_sharded:
        index = {"metadata": parts.metadata, "weight_map": parts.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
