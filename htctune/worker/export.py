"""Writes the model that is delivered, in a form that `pipeline` loads as it is."""

import json
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import GenerationConfig

from htctune.data.model_facts import OWN_LIMIT, adapter_needs_its_base, length_limit, merges_adapter
from htctune.data.sources import ModelSource
from htctune.job.card import CARD, PLACE
from htctune.settings import Settings
from htctune.worker.loading import load_base
from htctune.worker.merging import merge
from htctune.worker.verification import verify_saved


def export_model(
    folder: Path,
    model: Any,
    source: ModelSource,
    settings: Settings,
    labels: list[str],
    tokenizer: Any,
    task: Any,
    rows: Any = None,
) -> None:
    """Then loads it again, and compares it with `model` on the first `rows`, or else on a sentence."""
    if not settings.lora_rank:
        _save_whole(model, folder, tokenizer)
    elif merges_adapter(settings, task, source):
        _save_adapter(model, folder / "adapter")
        _save_whole(_merged(folder / "adapter", source, settings, labels, tokenizer, task), folder, tokenizer)
    else:
        if task.writes_text and adapter_needs_its_base(source, tokenizer):
            _save_whole(load_base(source, settings, labels, tokenizer, "auto", task)[0], folder, tokenizer)
        _save_adapter(model, folder)

    tokenizer.init_kwargs[OWN_LIMIT] = length_limit(model.config, tokenizer)
    tokenizer.model_max_length = min(settings.max_length, tokenizer.init_kwargs[OWN_LIMIT])
    tokenizer.save_pretrained(folder)
    _begin_card(folder, source, settings, task.usage(tokenizer))
    verify_saved(folder, model, source, tokenizer, task, rows)


def _save_adapter(model: Any, folder: Path) -> None:
    # Left to itself, peft asks the Hub whether the embeddings were resized.
    model.save_pretrained(str(folder), save_embedding_layers=False)


def _merged(
    adapter: Path, source: ModelSource, settings: Settings, labels: list[str], tokenizer: Any, task: Any
) -> Any:
    # The base is read again, since the one in memory is rounded to suit this device.
    base, _ = load_base(source, settings, labels, tokenizer, task.merged_dtype, task)
    return merge(PeftModel.from_pretrained(base, adapter, torch_device="cpu"))


def _save_whole(model: Any, folder: Path, tokenizer: Any) -> None:
    if not model.can_generate():
        model.save_pretrained(folder)
        return
    model.config.use_cache = True  # Trainer turned it off
    generation = model.generation_config
    stops = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    if tokenizer.eos_token_id not in stops:
        generation.eos_token_id = [token for token in (tokenizer.eos_token_id, *stops) if token is not None]
    # transformers loads settings that it then refuses to save, such as a temperature without sampling.
    model.generation_config = GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json", use_diff=True, keys_to_pop=["compile_config"])


def _begin_card(folder: Path, source: ModelSource, settings: Settings, usage: str) -> None:
    """The job adds the data, the settings and the scores."""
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
