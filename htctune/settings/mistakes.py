"""Finds the mistakes that a setting's type does not show."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

from htctune.settings.arguments import SHARDED_OPTIMIZERS
from htctune.settings.declarations import QUOTES, SEPARATORS, Settings
from htctune.settings.task_facts import TaskFacts, Tasks


def conflicts(settings: Settings, trainer: dict[str, Any], tasks: Tasks) -> Iterator[str]:
    """Gives a message for each mistake. `trainer` holds the TrainingArguments that the user gave."""
    if settings.train_file and settings.dataset_name:
        yield "Give train_file or dataset_name, not both."
    if settings.validation_file and not (settings.train_file or settings.dataset_name):
        yield "validation_file needs train_file or dataset_name."
    if settings.test_split and (settings.test_file or not settings.dataset_name):
        yield "test_split needs dataset_name, and cannot go with test_file."
    if (settings.max_new_tokens or settings.answer_pattern) and not (settings.test_file or settings.test_split):
        yield "max_new_tokens and answer_pattern need test_file or test_split."
    if settings.validation_share >= 1:
        yield "validation_share must be below 1."
    if (settings.folds or settings.fold) and not 0 < (settings.fold or 0) <= (settings.folds or 0):
        yield "Give folds and fold together, as in --folds 5 --fold 1. The fold counts from 1 to the number of folds."
    has_own_fraction = settings.validation_share != Settings.validation_share
    if settings.folds and (settings.validation_file or settings.validation_split or has_own_fraction):
        yield "With folds, one of them is the validation data. Leave out validation_file, _split and _share."
    yield from mistakes_in_reading(settings)
    yield from of_other_tasks(settings, trainer, tasks)
    if not settings.lora_rank and (settings.lora_alpha or settings.lora_modules or settings.merge_lora):
        yield "lora_alpha, lora_modules and merge_lora need lora_rank."
    if settings.lora_dropout and (settings.lora_dropout >= 1 or not settings.lora_rank):
        yield "lora_dropout needs lora_rank, and must be below 1."
    if settings.load_in_4bit and not settings.lora_rank:
        yield "load_in_4bit needs lora_rank, such as 16, since weights in 4 bits cannot be trained themselves."
    if settings.fsdp and settings.load_in_4bit:
        yield "Weights in 4 bits cannot be sharded. Give fsdp or load_in_4bit, not both."
    if settings.fsdp and trainer.get("optim", "sgd") not in SHARDED_OPTIMIZERS:
        yield f"With fsdp, optim must be one of {', '.join(SHARDED_OPTIMIZERS)}."
    if settings.fsdp and trainer.get("fp16"):
        yield "With fsdp, training is in bf16, or in fp32 on a GPU that lacks it. Leave fp16 out."

    if set(trainer.get("report_to", [])) - {"tensorboard", "none"}:
        yield "report_to takes only tensorboard or none. For W&B, use --use_wandb."
    if trainer.get("eval_strategy") == "no" and needs_evaluations(settings, trainer):
        yield "Early stopping and the best model need evaluations: set eval_strategy to epoch or steps."
    if trainer.get("bf16") and trainer.get("fp16"):
        yield "Set bf16 or fp16, not both."
    for name in ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"):
        if trainer.get(name) == 0:
            yield f"{name} must be above 0."
    for name in ("logging_steps", "eval_steps", "save_steps", "warmup_steps"):
        if trainer.get(name, 0) > 1 and trainer[name] % 1:
            yield f"{name} must be a whole number, or a fraction of the run below 1."
    for name in ("adam_beta1", "adam_beta2", "label_smoothing_factor"):
        if trainer.get(name, 0) >= 1:
            yield f"{name} must be below 1."


def of_other_tasks(settings: Settings, trainer: dict[str, Any], tasks: Tasks) -> Iterator[str]:
    """Gives a message for each setting that only other tasks read."""
    for name in sorted({name for task in tasks.values() for name in task.own_settings}):
        readers = [task for task in tasks if name in tasks[task].own_settings]
        if getattr(settings, name, trainer.get(name)) and settings.task not in readers:
            yield f"{name} needs --task {' or '.join(readers)}."


def unknown_metric(settings: Settings, task: type[TaskFacts]) -> Iterator[str]:
    """Gives a message if the task does not compute the metric to watch. A script's own hooks still might."""
    if settings.trainer.get("metric_for_best_model", "loss").removeprefix("eval_") not in task.directions():
        yield f"metric_for_best_model must be one of {', '.join(task.directions())}, or come from compute_metrics."


def mistakes_in_reading(settings: Settings) -> Iterator[str]:
    import regex

    yield from mistakes_in_tables(settings)
    for name, library in {"answer_pattern": re, "word_pattern": regex}.items():
        try:
            library.compile(getattr(settings, name) or "")
        except library.error as error:
            yield f"{name} is no regular expression: {error}."
    if columns := settings.label_columns:
        if settings.label_column != "label":
            yield "Give label_column or label_columns, not both."
        if len(columns) < 2 or not all(columns) or len({name.casefold() for name in columns}) < len(columns):
            yield "label_columns must name two or more different columns, such as joy,fear."


def mistakes_in_tables(settings: Settings) -> Iterator[str]:
    try:
        codecs.lookup(settings.encoding)
    except LookupError:
        yield f"There is no encoding named {settings.encoding}. Try utf-8, cp1252 or utf-16."
    separator, quote = settings.table_characters()
    if separator is not None and not re.fullmatch(r"[^\w\n\r'\"]", separator):
        yield f"separator must be one character that is no letter or quote, or one of {', '.join(SEPARATORS)}."
    if quote and (quote == separator or not re.fullmatch(r"[^\w\s,;|]", quote)):
        yield f"quote must be one character that is no letter or separator, or one of {', '.join(QUOTES)}."


def needs_evaluations(settings: Settings, trainer: dict[str, Any]) -> bool:
    follows_metric = trainer.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy")
    return bool(settings.early_stopping_patience or trainer.get("load_best_model_at_end") or follows_metric)
