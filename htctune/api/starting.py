"""Starts a job. This needs no torch, so a mistake in the flags shows within a second."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from htctune.errors import UserError
from htctune.job.job import S
from htctune.job.machine import ranks, slot
from htctune.job.process import prepare_process
from htctune.log import start_logging
from htctune.resume.training_job import TrainingJob
from htctune.settings import JobSettings, Settings
from htctune.settings.arguments import ALL_HOOKS, idle_arguments
from htctune.settings.flags import raise_all, read_settings, take_job_settings
from htctune.settings.prediction import PredictionSettings, read_prediction_settings

if TYPE_CHECKING:
    from htctune.tasks import Task


class Job(TrainingJob[S]):
    """What `start` returns."""

    def __init__(self, read: Callable[[list[str]], S], tasks: "dict[str, type[Task]]") -> None:
        super().__init__(read)
        self.tasks = tasks  # those that --task can name


@overload
def start() -> Job[JobSettings]: ...
@overload
def start(settings: type[S], task: "type[Task] | None" = None) -> Job[S]: ...
def start(settings: type[JobSettings] = JobSettings, task: "type[Task] | None" = None) -> Job[Any]:
    """Starts the job. From here on, signals and errors end the process with the exit code that train.sub expects.

    `settings` declares which flags the kit reads. By default it takes the run's name and the job's own few, and
    leaves the rest to the script. `task` is a task of your own. With several GPUs, the script runs once for each.
    """
    if slot.assigned_gpus() > 1 and "RANK" not in os.environ:
        sys.exit(ranks.launch(slot.assigned_gpus()))
    start_logging(quiet=not ranks.is_main())
    prepare_process()
    ranks.end_with_launcher()
    if not issubclass(settings, Settings):
        return Job(take_job_settings, {})

    from htctune.tasks import TASKS

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # such as "the new head is untrained"
    tasks = {task.name: task} | TASKS | {task.name: task} if task else TASKS  # the first is the default
    if issubclass(settings, PredictionSettings):
        predicting = Job(read_prediction_settings, tasks)
        if ranks.count() > 1:
            raise UserError("A prediction uses one GPU. Give gpus=1, and for more speed: htctune predict --jobs N")
        return predicting
    job = Job(partial(read_settings, tasks=tasks, kind=settings), tasks)
    if not job.run.pinned():  # a run that has begun keeps its flags
        raise_all(list(idle_arguments(job.settings.trainer, ALL_HOOKS)))
    return job
