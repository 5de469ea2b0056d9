"""The steps of train.py: the data, the arguments, the model, and the export."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from htctune.api.starting import Job
from htctune.data.corpus.split_rows import SplitRows
from htctune.data.corpus.test_set import read_test_set
from htctune.data.preparation import prepare
from htctune.data.reader import Reader
from htctune.data.sources import DataSource
from htctune.data.splits.hold_out import GROUP
from htctune.data.splits.trained_texts import TrainedTexts
from htctune.job.job import BaseJob
from htctune.job.machine import ranks
from htctune.log import log
from htctune.models.export.exporting import export_model
from htctune.models.loading import gets_new_head, load_for_training
from htctune.models.precision import detect_hardware
from htctune.models.source import ModelSource
from htctune.predict.testing import after_training
from htctune.settings import Settings
from htctune.settings.defaults import defaults_for
from htctune.storage.migrations import Rules
from htctune.tasks import Task
from htctune.tasks.model_tokenization import ModelTokenization
from htctune.trainer.token_budget import TokenBudgetTrainer
from htctune.trainer.training_arguments import arguments_for


@dataclass
class TrainingData:
    train: Dataset
    validation: Dataset | None
    test: Callable[[BaseJob], None]  # for `job.train`: scores the delivered model, and writes its predictions
    labels: list[str]  # the classes, if the task has any
    tokenizer: PreTrainedTokenizerBase
    rules: Rules
    trained: TrainedTexts  # by this run, and by those that made its base


def load_data(job: Job[Any], files: DataSource, base: ModelSource, task: Task) -> TrainingData:
    """Reads, checks and tokenizes the data into files on disk. If that is slow, later starts and a sweep reuse them.

    This also fills in the settings whose defaults follow from the data and the model, such as the number of epochs.
    """
    settings, tokenization = task.settings, ModelTokenization(base, task, job.rules)
    new_reader = partial(Reader, files, task, job.rules)
    folder = job.once(lambda folder: prepare(new_reader(), tokenization, folder), settings.of_training())
    data = tokenization.open_data(folder)
    data.log_summary(settings)
    job.note(data=data.summary)
    if settings.group_column and "validation" in data.keys:
        task.note_groups(data.validation, data.keys["validation"][:, GROUP].tolist())

    has_new_head = gets_new_head(base, task.head, data.labels)
    _choose_defaults(job, settings, defaults_for(task, len(data.train), tokenization.config, has_new_head))

    test_set = None
    if files.test_pin is not None:  # it is read now, so that a mistake in it shows before the training
        test_set = read_test_set(files, task, tokenization, data)
        log.info(f"Test data: {test_set.survey.describe()}.")
        for remark in test_set.survey.remarks:
            log.warning(remark)
    if test_set or not task.generates:
        task.metrics.require_libraries()
    test = partial(after_training, trained=tokenization, rows=SplitRows(new_reader, data.keys), test=test_set)
    return TrainingData(data.train, data.validation, test, data.labels, tokenization.tokenizer, job.rules, data.trained)


def _choose_defaults(job: Job[Any], settings: Settings, of_new_run: dict[str, Any]) -> None:
    defaults = job.rules.defaults
    used = settings.fill_in(of_new_run if defaults is None else defaults)
    if used:
        log.info(f"The defaults of this run: {' '.join(f'--{name} {json.dumps(used[name])}' for name in used)}")
    if defaults is None and ranks.is_main():
        job.run.note_defaults(used)


def training_arguments(base: ModelSource, task: Task, data: TrainingData) -> TrainingArguments:
    """Makes TrainingArguments from the flags, in the precision that suits this device and this model."""
    return arguments_for(task, detect_hardware(task.settings.trainer, base), data.validation is not None)


def load_model(base: ModelSource, task: Task, data: TrainingData, args: TrainingArguments) -> PreTrainedModel:
    """Loads the model with a head for the data's labels and, with --lora_rank, an adapter."""
    precision = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
    return load_for_training(base, task.settings, task.head, data.labels, data.tokenizer, precision, data.rules)


def exporter(trainer: TokenBudgetTrainer, base: ModelSource, data: TrainingData) -> Callable[[Path], None]:
    """Returns the function that saves the model as `pipeline` loads it, and compares it with the trained one."""
    task = trainer.task

    def export(folder: Path) -> None:
        export_model(folder, trainer.model, base, task.settings, data.labels, data.tokenizer, task.head, data.train)
        for place in filter(Path.is_dir, [folder, folder / "adapter"]):
            data.trained.write(place)

    return export
