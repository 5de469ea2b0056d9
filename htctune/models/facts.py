"""Tells what can be told of a model without torch, and so also before the wait."""

import importlib
import json
import re
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from htctune.data.unpacking import numbers_in
from htctune.errors import UserError
from htctune.models.source import ADAPTER_WEIGHTS, ModelSource, model_files, read_json

WRAPPERS = ("_orig_mod.", "module.")  # what torch.compile and DataParallel put before each weight's name
OWN_LIMIT = "pretrained_max_length"  # kept beside the run's limit in a delivered tokenizer
# These were pretrained in bf16, and their activations outgrow fp16.
TOO_LARGE_FOR_FP16 = re.compile(r"t5|pegasus|switch_transformers")


def is_classifier(config: Any) -> bool:
    return any(name.endswith("Classification") for name in config.architectures or [])


def has_lost_its_output_layer(config: Any) -> bool:
    """Tells whether the model was saved as a classifier, and so without the output layer that generates.

    That does not count if its embeddings serve as that layer.
    """
    # Flan-T5 and mT5, known by their gates, have a layer of their own whatever their config says.
    shares_embeddings = getattr(config, "tie_word_embeddings", False) and not getattr(config, "is_gated_act", False)
    return is_classifier(config) and not shares_embeddings


def has_model(model_class: str, config: Any) -> bool:
    """Tells whether that class of transformers, such as AutoModelForCausalLM, loads this kind of model."""
    # By its full path, since without torch transformers exports only stand-ins.
    classes = importlib.import_module("transformers.models.auto.modeling_auto")
    return type(config) in getattr(classes, model_class)._model_mapping


def length_limit(config: Any, tokenizer: Any) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or -1
    if any(family in config.model_type for family in ("roberta", "camembert", "mpnet", "longformer")):
        positions -= 2  # these count positions from 2
    limit = int(tokenizer.init_kwargs.get(OWN_LIMIT, tokenizer.model_max_length))
    return min(positions, limit) if positions > 0 else limit


def overflows_in_fp16(source: ModelSource) -> bool:
    try:
        return bool(TOO_LARGE_FOR_FP16.search(json.loads((source.folder / "config.json").read_bytes())["model_type"]))
    except (ValueError, KeyError):
        return False  # loading the model will name the damage


def is_saved_in_4_bits(source: ModelSource) -> bool:
    quantization = read_json(source.folder / "config.json").get("quantization_config") or {}
    return bool(quantization.get("load_in_4bit"))


def is_adapter_for_4_bits(source: ModelSource) -> bool:
    return bool(source.adapter and source.note.get("load_in_4bit"))


def refuse_unfit_for_4_bits(source: ModelSource, config: Any, is_training: bool) -> None:
    if getattr(config, "quantization_config", None) and not is_saved_in_4_bits(source):
        raise UserError(
            f"{source.name} is quantized in another way already. Leave load_in_4bit out, or name its original."
        )
    is_merged = source.note.get("load_in_4bit") and not source.adapter  # as one from a pack is
    if is_merged or (is_training and source.adapter):
        raise UserError(
            f"{source.name} has an adapter, whose training would be lost if it were merged and quantized to 4 bits. "
            "Leave load_in_4bit out, or start from the base model."
        )


def refuse_unfit_for_sharding(source: ModelSource, config: Any) -> None:
    """Refuses a model that skips layers, since the other processes would wait for the skipped shard."""
    for name, value in config.to_dict().items():
        if name.endswith("layerdrop") and value:
            raise UserError(f"{source.name} skips layers at random ({name}), and cannot be sharded. Leave fsdp out.")


def stop_tokens(source: ModelSource) -> list[int]:
    """Lists the tokens at which the pretrained model stops generating."""
    path = source.folder / "generation_config.json"
    try:
        config = json.loads((path if path.is_file() else source.folder / "config.json").read_bytes())
    except ValueError:
        raise UserError(f"{source.name}: {path.name} is cut short or damaged. Copy it again.") from None
    tokens = config.get("eos_token_id", config.get("text_config", {}).get("eos_token_id"))
    return tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]


def weight_sizes(source: ModelSource) -> dict[str, int]:
    """Counts the numbers in each weight of the safetensors files, and refuses files that could not be loaded."""
    sizes: dict[str, int] = {}
    folder = source.with_weights()
    for index in folder.glob("model.safetensors.index.json"):
        shards = set(re.findall(r'"([^"]+\.safetensors)"', index.read_text(errors="replace")))
        if not (folder / "model.safetensors").exists() and (
            lost := sorted(name for name in shards if not (folder / name).is_file())
        ):
            raise UserError(f"{source.name} lacks its file {lost[0]}. Copy the whole folder again.")
    for path in [*model_files(folder), *(source.adapter.glob(ADAPTER_WEIGHTS) if source.adapter else [])]:
        if path.suffix == ".safetensors":
            try:
                with safe_open(path, "np") as file:
                    for name in file.keys():  # noqa: SIM118
                        tensor = file.get_slice(name)
                        sizes[name] = numbers_in(name, tensor.get_shape(), tensor.get_dtype())
            except SafetensorError:
                raise UserError(f"{source.name}: {path.name} is cut short or damaged. Copy it again.") from None
        elif path.suffix == ".bin" and _is_cut_archive(path):
            raise UserError(f"{source.name}: {path.name} is cut short or damaged. Copy it again.")
    for wrapper in WRAPPERS:
        if sizes and all(name.startswith(wrapper) for name in sizes):
            raise UserError(
                f"The weights of {source.name} have names that begin with {wrapper!r}, so none would be loaded. "
                f"Save it again with model.{wrapper}save_pretrained(...)."
            )
    return sizes


def _is_cut_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in (b"PK", b"") and not zipfile.is_zipfile(file)
