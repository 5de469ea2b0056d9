"""Loads a model's folder as it stands, with no code and no kernels from elsewhere."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from htctune.errors import UserError
from htctune.job.machine import allocator
from htctune.models import quantization
from htctune.models.heads import Head
from htctune.models.source import ADAPTER_CONFIG, model_files


def from_folder(
    folder: Path, head: Head, dtype: Any, in_4_bits_on: torch.device | None = None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Loads a model, with transformers' report on its weights. It is on the CPU, unless it is to be in 4 bits."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model_class = getattr(transformers, head.model_class_for(config))
    is_packed = (getattr(config, "quantization_config", None) or {}).get("quant_method") == "bitsandbytes"
    load = partial(model_class.from_pretrained, folder, trust_remote_code=False, output_loading_info=True)
    if not (in_4_bits_on or is_packed):
        return load(dtype=dtype, **options, **_only_torchs_own_kernels(folder))

    dtype = torch.float32 if dtype == "float32" else dtype  # as a head names it
    allocator.hand_memory_back()
    config.update({name: options.pop(name) for name in list(options) if hasattr(config, name)})  # such as the labels
    options |= quantization.loading_options(model_class, config, in_4_bits_on or torch.device("cpu"))
    model, report = load(**options, **_only_torchs_own_kernels(folder))
    if in_4_bits_on and not quantization.quantized_layers(model):
        raise UserError(f"A {config.model_type} model has no layers that can be quantized. Leave load_in_4bit out.")
    quantization.compute_in(model.dtype if dtype == "auto" else dtype, model)
    return model if in_4_bits_on else model.dequantize().requires_grad_(), report


@contextmanager
def without_adapter(folder: Path) -> Iterator[Path]:
    """Gives a view of the folder without its adapter, which transformers would otherwise put on."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in model_files(folder):
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.resolve())
        yield Path(links)


def _only_torchs_own_kernels(folder: Path) -> dict[str, Any]:
    """Overrules a config.json that asks for kernels from the Hub, or for ones that only some GPUs can run."""
    config = json.loads((folder / "config.json").read_bytes())
    attention = "eager" if config.get("attn_implementation") == "eager" else None
    options: dict[str, Any] = {"attn_implementation": attention, "experts_implementation": None}
    # Left to itself, transformers unpacks such weights on old GPUs and not on new ones, where they cannot be trained.
    method = (config.get("quantization_config") or {}).get("quant_method")
    if method == "fp8":
        options["quantization_config"] = FineGrainedFP8Config(dequantize=True)
    elif method == "mxfp4":
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    return options
