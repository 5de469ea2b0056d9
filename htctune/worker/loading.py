"""Loads the model to train, with a head for the task and perhaps an adapter."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from htctune.data.sources import ModelSource
from htctune.errors import UserError
from htctune.log import log
from htctune.settings import Settings
from htctune.worker.precision import Hardware


def load_model(
    source: ModelSource, settings: Settings, labels: list[str], tokenizer: Any, hardware: Hardware, task: Any
) -> Any:
    transformers.set_seed(settings.trainer.get("seed", 42))  # for the new head and the adapter
    # Trained weights need fp32, or small updates round away. Frozen ones do not.
    dtype = hardware.dtype if settings.lora_rank else torch.float32
    model, new_layers = load_base(source, settings, labels, tokenizer, dtype, task)
    if settings.lora_rank:
        model = _add_adapter(model, source, settings, new_layers, task)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    total = sum(p.numel() for p in model.parameters())
    log.info(f"Model {source.name}: training {trained:,} of {total:,} parameters.")
    return model


def load_base(
    source: ModelSource, settings: Settings, labels: list[str], tokenizer: Any, dtype: Any, task: Any
) -> tuple[Any, list[str]]:
    """The model, and the names of its layers that had no pretrained weights."""
    folder = source.with_weights()
    options = task.model_options(labels) | _only_torchs_own_kernels(folder)
    try:
        model, report = getattr(transformers, task.model_class).from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, output_loading_info=True, **options
        )
    except (ImportError, ValueError) as error:
        raise UserError(
            f"Cannot use {source.name} for --task {settings.task}: {str(error).strip().splitlines()[0]}"
        ) from None
    task.set_up_model(model, tokenizer)
    model.name_or_path = model.config.name_or_path = source.name  # not the folder in this slot
    new = [*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])]
    return model, sorted({name.rpartition(".")[0] for name in new})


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


def _add_adapter(model: Any, source: ModelSource, settings: Settings, new_layers: list[str], task: Any) -> Any:
    config = LoraConfig(
        task_type=task.lora_type,
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        target_modules=settings.lora_modules or "all-linear",
        modules_to_save=new_layers or None,
        revision=source.revision,
    )
    try:
        model = get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"lora_modules: {error}") from None
    config.target_modules = sorted(config.target_modules or [])  # a set would be saved in a changing order
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            # peft would copy each input to fp32, only for autocast to copy it back.
            module.cast_input_dtype_enabled = False  # type: ignore[attr-defined]
    return model
