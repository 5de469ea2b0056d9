"""Loads the model to train, with a head for the task and perhaps an adapter."""

from typing import Any

import torch
import transformers

from htctune.data.model_facts import is_classifier, weight_sizes
from htctune.data.sources import ModelSource
from htctune.errors import UserError, first_line
from htctune.job import ranks
from htctune.log import log
from htctune.settings import Settings
from htctune.worker import four_bits, pretrained
from htctune.worker.adapter import add_adapter
from htctune.worker.folders import from_folder, without_adapter
from htctune.worker.merging import with_earlier_adapter
from htctune.worker.precision import Hardware
from htctune.worker.rehearsal import rehearse_saving


def load_model(
    source: ModelSource, settings: Settings, labels: list[str], tokenizer: Any, hardware: Hardware, task: Any
) -> Any:
    transformers.set_seed(settings.trainer.get("seed", 42))  # for the new head and the adapter
    # Trained weights need fp32, or small updates round away. Frozen ones do not.
    dtype: Any = hardware.dtype if settings.lora_rank else torch.float32
    if settings.fsdp and ranks.count() > 1 and not source.adapter:
        dtype = "auto"  # so that the processes share the file's pages, until each converts its own shards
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
    total = model.num_parameters()
    rounded = f", and holding {four_bits.count_rounded(model) / total:.0%} in 4 bits" if settings.load_in_4bit else ""
    log.info(f"Model {source.name}: training {trained:,} of {total:,} parameters{rounded}.")
    return model


def load_base(
    source: ModelSource, settings: Settings, labels: list[str], tokenizer: Any, dtype: Any, task: Any
) -> tuple[Any, list[str]]:
    """The model, and the names of its layers that had no pretrained weights."""
    weight_sizes(source)  # which names a damaged file
    try:
        # A head of another size is made anew. Any other mismatch is refused below, with a plainer message.
        options = {"ignore_mismatched_sizes": True} | task.model_options(labels)
        with without_adapter(source.with_weights()) as folder:
            model, report = from_folder(folder, task, dtype, _device_for_4_bits(settings), **options)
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


def _device_for_4_bits(settings: Settings) -> torch.device | None:
    if not settings.load_in_4bit:
        return None
    has_gpu = torch.cuda.is_available() and not settings.trainer.get("use_cpu")
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")


def weight_shapes(model: Any) -> dict[str, Any]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def _classes_of(model: Any, task: Any) -> list[str]:
    return list(model.config.id2label.values()) if task.has_classes else []


def _labels_of_head(source: ModelSource) -> list[str]:
    """Empty unless the model was saved as a classifier."""
    config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    return [str(label) for _, label in sorted(config.id2label.items())] if is_classifier(config) else []
