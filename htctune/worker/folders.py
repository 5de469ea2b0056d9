"""Loads a model's folder as it stands, with no code and no kernels from elsewhere."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from htctune.data.sources import ADAPTER_CONFIG, model_files


def from_folder(folder: Path, task: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report on its weights."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model_class = getattr(transformers, task.model_class_for(config))
    options |= _only_torchs_own_kernels(folder)
    return model_class.from_pretrained(folder, trust_remote_code=False, output_loading_info=True, **options)


@contextmanager
def without_adapter(folder: Path) -> Iterator[Path]:
    """transformers would put on the adapter that it finds beside the weights, whatever its task."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in model_files(folder):
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.resolve())
        yield Path(links)


def _only_torchs_own_kernels(folder: Path) -> dict[str, Any]:
    """A model's config.json may ask for kernels that come from the Hub, or that only some cards can run."""
    config = json.loads((folder / "config.json").read_bytes())
    attention = "eager" if config.get("attn_implementation") == "eager" else None
    options: dict[str, Any] = {"attn_implementation": attention, "experts_implementation": None}
    # Left to itself, transformers unpacks such weights on old cards and not on new ones, where they cannot be trained.
    method = (config.get("quantization_config") or {}).get("quant_method")
    if method == "fp8":
        options["quantization_config"] = FineGrainedFP8Config(dequantize=True)
    elif method == "mxfp4":
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    return options
