"""Loads the model to train, with a head for the task and perhaps an adapter."""

from typing import Any

import torch
import transformers

from htctune.errors import UserError, first_line
from htctune.job.machine import ranks
from htctune.log import log
from htctune.models import pretrained, quantization
from htctune.models.adapter import add_adapter
from htctune.models.export.rehearsal import rehearse_saving
from htctune.models.facts import is_classifier, weight_sizes
from htctune.models.from_folder import from_folder, without_adapter
from htctune.models.heads import Head
from htctune.models.merging import with_earlier_adapter
from htctune.models.source import ModelSource
from htctune.settings import Settings
from htctune.storage.migrations import Rules


def load_for_training(
    source: ModelSource,
    settings: Settings,
    head: Head,
    labels: list[str],
    tokenizer: Any,
    precision: torch.dtype,
    rules: Rules,
) -> Any:
    transformers.set_seed(settings.trainer.get("seed", 42))  # for the new head and the adapter
    # Trained weights need fp32, or small updates round away. Frozen ones do not.
    dtype: Any = precision if settings.lora_rank else torch.float32
    if settings.fsdp and ranks.count() > 1 and not source.adapter:
        dtype = "auto"  # so that the processes share the file's pages, until each converts its own shards
    model, new_layers = load_base(source, settings, labels, tokenizer, dtype, head)
    if not head.generates and (old_labels := _labels_of_head(source)):
        is_kept = pretrained.old_places(old_labels, _classes_of(model, labels))
        difference = "has other labels" if labels or len(old_labels) > 1 else "may have other units"
        fate = "kept" if is_kept else f"replaced, since the data {difference}"
        log.info(f"The model's head, for {', '.join(old_labels[:8])}{', ...' * (len(old_labels) > 8)}, is {fate}.")
    elif new_layers:
        log.info(f"These layers are new, and have no pretrained weights: {', '.join(new_layers)}.")
    if source.adapter:
        log.info(f"{source.name} is an adapter, and is merged into its base first. A head that it has is left behind.")
    if head.generates:
        pretrained.require_a_place_for(tokenizer.eos_token, model, source.name, tokenizer)
    rehearse_saving(model, tokenizer, source, settings, head)
    if settings.lora_rank:
        model = add_adapter(model, source, settings, tokenizer, new_layers, head, rules)
    source.loaded_shapes = weight_shapes(model)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    total = model.num_parameters()
    quantized = (
        f", and holding {quantization.count_quantized(model) / total:.0%} in 4 bits" if settings.load_in_4bit else ""
    )
    log.info(f"Model {source.name}: training {trained:,} of {total:,} parameters{quantized}.")
    return model


def load_base(
    source: ModelSource, settings: Settings, labels: list[str], tokenizer: Any, dtype: Any, head: Head
) -> tuple[Any, list[str]]:
    """Loads the model, and names its layers that had no pretrained weights."""
    weight_sizes(source)  # which names a damaged file
    try:
        # A head of another size is made anew. Any other mismatch is refused below, with a plainer message.
        options = {"ignore_mismatched_sizes": True} | head.options(labels)
        with without_adapter(source.with_weights()) as folder:
            model, report = from_folder(folder, head, dtype, _device_for_4_bits(settings), **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot use {source.name} for --task {settings.task}: {first_line(error)}") from None
    head.set_up_model(model, tokenizer, settings)
    model.name_or_path = model.config.name_or_path = source.name  # not the folder in this slot
    new_layers = pretrained.untrained_layers(model, source.name, report)
    if source.adapter:
        model = with_earlier_adapter(model, source.adapter, source.name)
    if not head.generates and len(old_labels := _labels_of_head(source)) == model.config.num_labels:
        # peft trains and saves the layers of these two names by itself.
        replaced = pretrained.fit_head_to_labels(model, old_labels, _classes_of(model, labels))
        new_layers += [name for name in replaced if not name.startswith(("classifier", "score"))]
    return model, new_layers


def gets_new_head(source: ModelSource, head: Head, labels: list[str]) -> bool:
    outputs = list(head.options(labels).get("id2label", {}).values())
    return not pretrained.old_places(_labels_of_head(source), outputs)


def _device_for_4_bits(settings: Settings) -> torch.device | None:
    if not settings.load_in_4bit:
        return None
    has_gpu = torch.cuda.is_available() and not settings.trainer.get("use_cpu")
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")


def weight_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def _classes_of(model: Any, labels: list[str]) -> list[str]:
    return list(model.config.id2label.values()) if labels else []


def _labels_of_head(source: ModelSource) -> list[str]:
    """Lists the labels of a model that was saved as a classifier."""
    config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    return [str(label) for _, label in sorted(config.id2label.items())] if is_classifier(config) else []
