"""Writes the model that is delivered, in a form that `pipeline` loads as it is."""

from pathlib import Path
from typing import Any

from peft import PeftModel

from htctune.data.sources import ModelSource
from htctune.settings import Settings
from htctune.worker.loading import load_base


def export_model(
    folder: Path, model: Any, source: ModelSource, settings: Settings, labels: list[str], tokenizer: Any, task: Any
) -> None:
    if settings.lora_rank and (settings.merge_lora or task.always_merges):
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        # The base is read again, since the one in memory is rounded to suit this device.
        base, _ = load_base(source, settings, labels, tokenizer, "auto", task)
        model = PeftModel.from_pretrained(base, folder / "adapter", torch_device="cpu").merge_and_unload()
    model.config.use_cache = True  # Trainer turned it off
    # Left to itself, peft asks the Hub whether the embeddings were resized.
    model.save_pretrained(folder, **{"save_embedding_layers": False} if isinstance(model, PeftModel) else {})
    tokenizer.save_pretrained(folder)
