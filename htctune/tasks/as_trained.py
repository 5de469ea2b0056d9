"""Completes a prediction's settings from the note that training has left in the model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from htctune.errors import UserError
from htctune.models.facts import is_adapter_for_4_bits, is_saved_in_4_bits
from htctune.models.source import NOTE, ModelSource, read_json
from htctune.models.training_note import NOTED
from htctune.settings.flags import raise_all
from htctune.settings.mistakes import of_other_tasks
from htctune.settings.prediction import INPUT_COLUMNS, LABEL_COLUMNS, OF_READING, PredictionSettings
from htctune.storage.migrations import training_settings_beside
from htctune.tasks.task import Task


def as_trained(
    settings: PredictionSettings, source: ModelSource, tasks: Mapping[str, type[Task]]
) -> PredictionSettings:
    """Takes the model's own settings wherever the user gave none."""
    tokenizer = read_json(source.tokenizer_folder / "tokenizer_config.json")
    note = tokenizer.get(NOTE) or _note_from_record(source)
    has_template = "chat_template" in tokenizer or any(source.tokenizer_folder.glob("chat_template.*"))
    task = _task_for(settings.task, note.get("task"), source, tasks)
    if note and settings.text_pair_column and not note.get("text_pair_column"):
        raise UserError(f"{source.name} was trained on single texts. Leave --text_pair_column out.")
    implied = tasks[task].head.settings_implied_by(read_json(source.folder / "config.json"))
    settings = as_noted(settings, {"is_chat": has_template} | (note or implied) | {"task": task})
    raise_all(list(of_other_tasks(settings, {}, tasks)))
    if settings.system_prompt and not settings.is_chat:
        raise UserError(f"--system_prompt would do nothing: {source.name} is no chat model. Leave it out.")
    if source.adapter and source.adapter.parent != source.folder and tasks[task].head.always_merges:
        lacking = (
            "does not hold the limit on the generated length" if tasks[task].generates else "does not name its labels"
        )
        raise UserError(f"{source.name} is an adapter, which {lacking}. Name the merged model.")
    needs_4_bits = is_saved_in_4_bits(source) or is_adapter_for_4_bits(source)
    if settings.load_in_4bit is None and needs_4_bits:
        return replace(settings, load_in_4bit=True)
    return settings


def as_noted(settings: PredictionSettings, note: dict[str, Any]) -> PredictionSettings:
    settings = replace(settings, task=note["task"], is_chat=note["is_chat"])
    for names in (INPUT_COLUMNS, LABEL_COLUMNS, *([name] for name in OF_READING)):
        if not set(names) & set(settings.given):
            settings = replace(settings, **{name: note[name] for name in names if note.get(name) is not None})
    return settings


def _task_for(given: str, noted: str | None, source: ModelSource, tasks: Mapping[str, type[Task]]) -> str:
    config = read_json(source.folder / "config.json")
    if noted and noted not in tasks and not given:
        raise UserError(
            f"{source.name} was trained for your own task {noted!r}. Predict with a copy of predict.py that has it: "
            "see docs/changing.md."
        )
    fitting = [noted] if noted and noted in tasks else [name for name in tasks if tasks[name].head.is_in(config)]
    if not fitting:
        raise UserError(f"{source.name} has not been trained for any task that the kit knows. Train it first.")
    if given and given not in fitting:
        raise UserError(f"{source.name} is a model for --task {fitting[0]}, and not for {given}. Leave --task out.")
    return given or fitting[0]


def _note_from_record(source: ModelSource) -> dict[str, Any]:
    settings = training_settings_beside(source.tokenizer_folder)
    return {name: settings[name] for name in NOTED if name in settings}
