"""Loads the model to train, with a head for the task and perhaps an adapter."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from htctune.data.model_facts import is_classifier, weight_sizes
from htctune.data.sources import ADAPTER_CONFIG, ModelSource, model_files
from htctune.errors import UserError, first_line
from htctune.log import log
from htctune.settings import Settings
from htctune.worker import pretrained
from htctune.worker.adapter import add_adapter
from htctune.worker.merging import with_earlier_adapter
from htctune.worker.precision import Hardware
from htctune.worker.rehearsal import rehearse_saving


def load_model(
    source: ModelSource, settings: Settings, labels: list[str], tokenizer: Any, hardware: Hardware, task: Any
) -> Any:
    transformers.set_seed(settings.trainer.get("seed", 42))  # for the new head and the adapter
    # Trained weights need fp32, or small updates round away. Frozen ones do not.
    dtype = hardware.dtype if settings.lora_rank else torch.float32
    model, new_layers = load_base(source, settings, labels, tokenizer, dtype, task)
    if not task.writes_text and (old_labels := _labels_of_head(source)):
        is_kept = pretrained.old_places(old_labels, _classes_of(model, task))
        difference = "has other labels" if labels or len(old_labels) > 1 else "may have other units"
        fate = "kept" if is_kept else f"replaced, since the data {difference}"
        log.info(f"The model's head, for {', '.join(old_labels[:8])}{', ...' * (len(old_labels) > 8)}, is {fate}.")
    elif new_layers:
        log.info(f"These layers have no pretrained weights, and start at random: {', '.join(new_layers)}.")
    if source.adapter:
        log.info(f"{source.name} is an adapter, and is merged into its base first. A head that it has is left behind.")
    if task.writes_text:
        pretrained.require_a_place_for(tokenizer.eos_token, model, source.name, tokenizer)
    rehearse_saving(model, tokenizer, source, settings, task)
    if settings.lora_rank:
        model = add_adapter(model, source, settings, tokenizer, new_layers, task)
    model.weights_as_loaded = weight_shapes(model)  # to tell later whether the script has changed its layers
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    total = sum(p.numel() for p in model.parameters())
    log.info(f"Model {source.name}: training {trained:,} of {total:,} parameters.")
    return model


def load_base(
    source: ModelSource, settings: Settings, labels: list[str], tokenizer: Any, dtype: Any, task: Any
) -> tuple[Any, list[str]]:
    """The model, and the names of its layers that had no pretrained weights."""
    weight_sizes(source)  # which names a damaged file
    try:
        # A head of another size is made anew. Any other mismatch is refused below, with a plainer message.
        options = {"dtype": dtype, "ignore_mismatched_sizes": True} | task.model_options(labels)
        with _without_adapter(source.with_weights()) as folder:
            model, report = from_folder(folder, task, **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot use {source.name} for --task {settings.task}: {first_line(error)}") from None
    task.set_up_model(model, tokenizer, settings)
    model.name_or_path = model.config.name_or_path = source.name  # not the folder in this slot
    new_layers = pretrained.untrained_layers(model, source.name, report)
    if source.adapter:
        model = with_earlier_adapter(model, source.adapter, source.name)
    if not task.writes_text and len(old_labels := _labels_of_head(source)) == model.config.num_labels:
        # peft trains and saves the layers of these two names by itself.
        replaced = pretrained.fit_head_to_labels(model, old_labels, _classes_of(model, task))
        new_layers += [name for name in replaced if not name.startswith(("classifier", "score"))]
    return model, new_layers


def weight_shapes(model: Any) -> dict[str, Any]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def from_folder(folder: Path, task: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report on its weights."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model_class = getattr(transformers, task.model_class_for(config))
    options |= _only_torchs_own_kernels(folder)
    return model_class.from_pretrained(folder, trust_remote_code=False, output_loading_info=True, **options)


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers would put on the adapter that it finds beside the weights, whatever its task."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in model_files(folder):
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.resolve())
        yield Path(links)


def _classes_of(model: Any, task: Any) -> list[str]:
    return list(model.config.id2label.values()) if task.has_classes else []


def _labels_of_head(source: ModelSource) -> list[str]:
    """Empty unless the model was saved as a classifier."""
    config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    return [str(label) for _, label in sorted(config.id2label.items())] if is_classifier(config) else []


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
