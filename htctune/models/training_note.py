"""Notes in a delivered model how it was trained, so that prediction can treat text alike."""

from typing import Any

from htctune.models.source import NOTE
from htctune.settings import Settings
from htctune.settings.prediction import INPUT_COLUMNS, LABEL_COLUMNS

NOTED = ("task", "text_pair_column", *INPUT_COLUMNS, *LABEL_COLUMNS)


def note_training(tokenizer: Any, settings: Settings, is_chat: bool, base_pin: str) -> None:
    of_adapter = {"base": base_pin, "load_in_4bit": bool(settings.load_in_4bit)} if settings.lora_rank else {}
    tokenizer.init_kwargs[NOTE] = note_of(settings, is_chat) | of_adapter


def note_of(settings: Settings, is_chat: bool) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in NOTED} | {"is_chat": is_chat}
