"""Finds a job's task, model and files, and makes sure that this machine can work on them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from htctune.api.starting import Job
from htctune.data.corpus.input_files import find_input
from htctune.data.packs import find_pack
from htctune.data.sources import DataSource, find_data
from htctune.models.source import ModelSource, find_model
from htctune.resume.guard import require_known_trainer
from htctune.settings import Settings
from htctune.settings.prediction import PredictionSettings
from htctune.storage.archive import fingerprint
from htctune.tasks import Task
from htctune.tasks.as_trained import as_trained


@dataclass
class InputFiles:
    paths: list[Path]
    pins: dict[str, str]  # identify their content, for `job.begin`


def task_of(job: Job[Any]) -> Task:
    """Makes the task that --task names, or the one that `start` was given."""
    return job.tasks[job.settings.task](job.settings)


def find_model_and_data(job: Job[Any]) -> tuple[ModelSource, DataSource]:
    """Finds the model and the data on disk, in a pack or on the Hub.

    A run that has begun gets the revisions that it began on.
    """
    settings: Settings = job.settings
    pack = find_pack(settings)
    files = find_data(settings, job.run.pinned(), pack)
    model = find_model(settings, job.run.pinned(), pack)

    # Importing torch takes seconds, so it comes after the checks above. A bad machine must show before `job.begin`.
    from htctune.job.machine.device import usable_gpu

    require_known_trainer()
    if not settings.trainer.get("use_cpu"):
        usable_gpu()
    return model, files


def find_model_and_input(job: Job[PredictionSettings]) -> tuple[ModelSource, InputFiles]:
    """Finds the model and the input.

    Where the user gave no task, columns or length, `job.settings` gets those of the model's training.
    """
    paths = find_input(job.settings)
    model = find_model(job.settings, job.run.pinned(), find_pack(job.settings, only_model=True))
    job.settings = as_trained(job.settings, model, job.tasks)
    return model, InputFiles(paths, {"input": fingerprint(paths)})
