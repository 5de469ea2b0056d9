"""Notes in a delivered model how it was trained, so that prediction can treat text alike."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from htctune.data.model_facts import is_adapter_for_4_bits, is_saved_in_4_bits
from htctune.data.sources import NOTE, ModelSource, read_json
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.settings.flags import raise_all
from htctune.settings.mistakes import of_other_tasks
from htctune.settings.prediction import PredictionSettings
from htctune.storage.record import RECORD_FILE

QUESTION_COLUMNS = ("text_column", "prompt_column")
ANSWER_COLUMNS = ("label_column", "label_columns", "completion_column")
NOTED = ("task", "text_pair_column", *QUESTION_COLUMNS, *ANSWER_COLUMNS)


def note_training(tokenizer: Any, settings: Settings, is_chat: bool, base_pin: str) -> None:
    of_adapter = {"base": base_pin, "load_in_4bit": bool(settings.load_in_4bit)} if settings.lora_rank else {}
    tokenizer.init_kwargs[NOTE] = note_of(settings, is_chat) | of_adapter


def note_of(settings: Settings, is_chat: bool) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in NOTED} | {"is_chat": is_chat}


def as_trained(settings: PredictionSettings, source: ModelSource, tasks: Mapping[str, Any]) -> PredictionSettings:
    """The settings, with the model's own wherever the user gave none."""
    tokenizer = read_json(source.tokenizer_folder / "tokenizer_config.json")
    note = tokenizer.get(NOTE) or _note_from_record(source)
    has_template = "chat_template" in tokenizer or any(source.tokenizer_folder.glob("chat_template.*"))
    task = _task_for(settings.task, note.get("task"), source, tasks)
    if note and settings.text_pair_column and not note.get("text_pair_column"):
        raise UserError(f"{source.name} was trained on single texts. Leave --text_pair_column out.")
    settings = as_noted(settings, {"is_chat": has_template} | note | {"task": task})
    raise_all(list(of_other_tasks(settings, {}, tasks)))
    if settings.system_prompt and not settings.is_chat:
        raise UserError(f"--system_prompt would do nothing: {source.name} is no chat model. Leave it out.")
    if source.adapter and source.adapter.parent != source.folder and tasks[task].always_merges:
        lacking = "does not hold its answers' length limit" if tasks[task].writes_text else "does not name its labels"
        raise UserError(f"{source.name} is an adapter, which {lacking}. Name the merged model.")
    needs_4_bits = is_saved_in_4_bits(source) or is_adapter_for_4_bits(source)
    if settings.load_in_4bit is None and needs_4_bits:
        return replace(settings, load_in_4bit=True)
    return settings


def as_noted(settings: PredictionSettings, note: dict[str, Any]) -> PredictionSettings:
    settings = replace(settings, task=note["task"], is_chat=note["is_chat"])
    for names in (QUESTION_COLUMNS, ANSWER_COLUMNS, ["text_pair_column"]):
        if not set(names) & set(settings.given):
            settings = replace(settings, **{name: note[name] for name in names if note.get(name)})
    return settings


def _task_for(given: str, noted: str | None, source: ModelSource, tasks: Mapping[str, Any]) -> str:
    config = read_json(source.folder / "config.json")
    fitting = (
        [noted] if noted and noted in tasks else [name for name, task in tasks.items() if task.was_learnt_by(config)]
    )
    if not fitting:
        raise UserError(f"{source.name} has not been trained for any task that the kit knows. Train it first.")
    if given and given not in fitting:
        raise UserError(f"{source.name} is a model for --task {fitting[0]}, and not for {given}. Leave --task out.")
    return given or fitting[0]


def _note_from_record(source: ModelSource) -> dict[str, Any]:
    """The first release noted nothing in the model, but the run's record may still lie beside it."""
    folder = source.tokenizer_folder
    settings = read_json(folder.parent / RECORD_FILE).get("settings", {}) if folder.name == "model" else {}
    return {name: settings[name] for name in NOTED if name in settings}
