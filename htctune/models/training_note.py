"""Notes in a delivered model how it was trained, so that prediction can treat text alike, and score it fairly."""

from typing import Any

from htctune.data.splits.trained_texts import TrainedTexts
from htctune.models.facts import is_classifier
from htctune.models.source import NOTE, ModelSource
from htctune.settings import Settings
from htctune.settings.prediction import INPUT_COLUMNS, LABEL_COLUMNS, OF_READING
from htctune.storage.migrations import training_settings_beside

NOTED = ("task", *OF_READING, *INPUT_COLUMNS, *LABEL_COLUMNS)


def note_training(tokenizer: Any, settings: Settings, is_chat: bool, base_pin: str) -> None:
    of_adapter = {"base": base_pin, "load_in_4bit": bool(settings.load_in_4bit)} if settings.lora_rank else {}
    tokenizer.init_kwargs[NOTE] = note_of(settings, is_chat) | of_adapter


def note_of(settings: Settings, is_chat: bool) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in NOTED} | {"is_chat": is_chat}


def texts_of_base(source: ModelSource, config: Any) -> TrainedTexts:
    """Finds what a model that starts a run has been fine-tuned on. Pretraining does not count."""
    is_tuned = source.note or source.adapter or is_classifier(config) or training_settings_beside(source.folder)
    return TrainedTexts.read(source.tokenizer_folder) or TrainedTexts(is_complete=not is_tuned)


def texts_of_model(source: ModelSource) -> TrainedTexts:
    """Finds what a model that predicts has been trained on."""
    return TrainedTexts.read(source.tokenizer_folder) or TrainedTexts(is_complete=False)
