"""Writes the model that is delivered, in a form that `pipeline` loads as it is."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import GenerationConfig

from htctune.job.machine.device import moved_off_the_gpu
from htctune.job.outputs.model_card import CARD, PLACE
from htctune.log import log
from htctune.models import quantization
from htctune.models.export.form import adapter_needs_its_base, merges_adapter
from htctune.models.export.quantized_merge import write_merged
from htctune.models.export.verification import verify_saved
from htctune.models.facts import OWN_LIMIT, is_saved_in_4_bits, length_limit
from htctune.models.heads import Head
from htctune.models.loading import load_base
from htctune.models.merging import merge
from htctune.models.source import ModelSource
from htctune.pools import LARGE_FILE_BYTES
from htctune.settings import Settings


def export_model(
    folder: Path,
    model: Any,
    source: ModelSource,
    settings: Settings,
    labels: list[str],
    tokenizer: Any,
    head: Head,
    rows: Any,
) -> None:
    """Saves the model, loads it again, and compares the two on the first `rows`."""

    def base_in(dtype: str) -> Any:
        """Reads the base again, since the one in memory was cast or quantized to suit this device."""
        return load_base(source, settings, labels, tokenizer, dtype, head)[0]

    with moved_off_the_gpu(model) if settings.load_in_4bit else nullcontext():  # where the next copy is quantized
        if not settings.lora_rank:
            _save_whole(model, folder, tokenizer)
        elif merges_adapter(settings, head, source):
            _save_adapter(model, folder / "adapter")
            _save_merged(base_in(head.merged_dtype), folder, tokenizer)
        else:
            if head.generates and (adapter_needs_its_base(source, tokenizer) or _is_small_in_4_bits(model)):
                _save_whole(base_in("auto"), folder, tokenizer)
            _save_adapter(model, folder)

    tokenizer.init_kwargs[OWN_LIMIT] = length_limit(model.config, tokenizer)
    tokenizer.model_max_length = min(settings.max_length, tokenizer.init_kwargs[OWN_LIMIT])
    tokenizer.save_pretrained(folder)
    if (folder / "adapter").exists():  # used alone, it needs the template, and the note of how it was trained
        tokenizer.save_pretrained(folder / "adapter")
    _begin_card(folder, source, settings, _usage(folder, model, source, head.usage(tokenizer)))
    verify_saved(folder, model, source, tokenizer, head, rows)


def _save_adapter(model: Any, folder: Path) -> None:
    # Left to itself, peft asks the Hub whether the embeddings were resized.
    model.save_pretrained(str(folder), save_embedding_layers=False)


def _is_small_in_4_bits(model: Any) -> bool:
    """Tells whether the quantized base can come along. Without it, `pipeline` would take the unquantized one."""
    return bool(quantization.quantized_layers(model)) and model.get_memory_footprint() <= LARGE_FILE_BYTES


def _save_merged(base: Any, folder: Path, tokenizer: Any) -> None:
    adapted = PeftModel.from_pretrained(base, folder / "adapter", torch_device="cpu")
    if quantization.quantized_layers(base):
        _save_whole(base, folder, tokenizer, partial(write_merged, adapted))
    else:
        _save_whole(merge(adapted), folder, tokenizer)


def _save_whole(model: Any, folder: Path, tokenizer: Any, save: Callable[[Path], None] | None = None) -> None:
    save = save or model.save_pretrained
    if not model.can_generate():
        save(folder)
        return
    model.config.use_cache = True  # Trainer turned it off
    generation = model.generation_config
    stops = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    if tokenizer.eos_token_id not in stops:
        generation.eos_token_id = [token for token in (tokenizer.eos_token_id, *stops) if token is not None]
    # transformers loads settings that it then refuses to save, such as a temperature without sampling.
    model.generation_config = GenerationConfig()
    try:
        save(folder)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json", use_diff=True, keys_to_pop=["compile_config"])


def _usage(folder: Path, model: Any, source: ModelSource, usual: str) -> str:
    if (folder / "config.json").exists() or not quantization.quantized_layers(model) or is_saved_in_4_bits(source):
        return usual
    log.info("The adapter comes without its base. Its README.md shows how to load that in 4 bits, as the scores need.")
    return quantization.usage(model)


def _begin_card(folder: Path, source: ModelSource, settings: Settings, usage: str) -> None:
    """Begins the model card. The job adds the data, the settings and the scores."""
    library = "peft" if (folder / "adapter_config.json").exists() else "transformers"
    on_hub = f"base_model: {json.dumps(source.name)}\n" if source.revision else ""
    base = json.dumps({"name": source.name, "revision": source.revision}, ensure_ascii=False)
    parts = [
        f"---\nlibrary_name: {library}\n{on_hub}---",
        f"# {settings.run}",
        f"Fine-tuned with htctune, for the task `{settings.task}`. The base model's licence applies to it too.",
        f"## Base model\n\n```json\n{base}\n```",
        f'## Use\n\n```python\nfolder = "results/{settings.run}/model"\n\n{usage}\n```',
        PLACE,
    ]
    (folder / CARD).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
