"""Starts a job. This needs no torch, so a mistake in the flags shows within a second."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast, overload

from htctune.api.mapping import Mapping
from htctune.errors import UserError
from htctune.job.job import S
from htctune.job.machine import ranks, slot
from htctune.job.named_files import declared_flags
from htctune.job.process import prepare_process
from htctune.log import start_logging
from htctune.resume.training_job import TrainingJob
from htctune.settings import JobSettings, Settings
from htctune.settings.arguments import ALL_HOOKS, idle_arguments
from htctune.settings.flags import declared_in, help_for, raise_all, read_settings, take_job_settings
from htctune.settings.mapping import MapSettings, take_map_settings
from htctune.settings.prediction import PredictionSettings, read_prediction_settings

if TYPE_CHECKING:
    from htctune.tasks import Task


class Job(TrainingJob[S]):
    """What `start` returns."""

    def __init__(self, kind: type[S], own_task: "type[Task] | None") -> None:
        self.kind, self.own_task = kind, own_task
        super().__init__(self._read_settings)
        if isinstance(self.settings, PredictionSettings) and ranks.count() > 1:
            raise UserError("A prediction uses one GPU. Give gpus=1, and for more speed: htctune predict --jobs N")
        if isinstance(self.settings, Settings) and not self.run.pinned():  # a run that has begun keeps its flags
            raise_all(list(idle_arguments(self.settings.trainer, ALL_HOOKS)))
        self._mapping = Mapping(cast(Job[MapSettings], self)) if isinstance(self.settings, MapSettings) else None

    def begin(self, identity: dict[str, Any]) -> None:
        super().begin(identity | self._mapping.identity() if self._mapping else identity)

    def map(
        self,
        answer: Callable[[list[dict[str, Any]]], list[dict[str, Any]]],
        batch_size: int = 64,
        sort_by: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        """Calls `answer(rows)` until each row of --input_file has an answer, and writes results/RUN/predictions.

        With `sort_by`, such as a text's length, rows that are alike share a batch. The output keeps the input's order.
        """
        if not self._mapping:
            raise UserError("job.map needs its settings. Begin the script with htctune.start(htctune.MapSettings).")
        if not (isinstance(batch_size, int) and batch_size >= 1):
            raise UserError(f"job.map's batch_size must be a whole number from 1 on, not {batch_size!r}.")
        try:
            if not self.has_begun:
                self.begin({})
            self._mapping.run(answer, batch_size, sort_by)
        except Exception as error:
            self.fail(error)

    @property
    def tasks(self) -> "dict[str, type[Task]]":
        """The tasks that --task can name. The first is the default."""
        from htctune.tasks import TASKS

        own = {self.own_task.name: self.own_task} if self.own_task else {}
        return own | {name: task for name, task in TASKS.items() if name not in own}

    def _read_settings(self, arguments: list[str]) -> Any:
        if issubclass(self.kind, MapSettings):
            return take_map_settings(arguments, declared_flags(Path(sys.argv[0])), self.kind)
        if not issubclass(self.kind, Settings):
            return take_job_settings(arguments, declared_flags(Path(sys.argv[0])))
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # such as "the new head is untrained"
        if self.own_task:
            raise_all(list(self.own_task.mistakes()))
        if issubclass(self.kind, PredictionSettings):
            return read_prediction_settings(arguments)
        return read_settings(arguments, self.tasks, self.kind)


class _OnlyHelp:
    """Stands in for the job until the script has printed its own help. A script that has none ends at its first use."""

    def __getattr__(self, name: str) -> NoReturn:
        sys.exit(0)


@overload
def start() -> Job[JobSettings]: ...
@overload
def start(settings: type[S], task: "type[Task] | None" = None) -> Job[S]: ...
def start(settings: type[JobSettings] = JobSettings, task: "type[Task] | None" = None) -> Job[Any]:
    """Starts the job. From here on, signals and errors end the process with the exit code that train.sub expects.

    `settings` declares which flags the kit reads. By default it takes the run's name and the job's own few, and
    leaves the rest to the script. `task` is a task of your own. With several GPUs, the script runs once for each,
    unless it is one for `job.map`.
    """
    if not issubclass(settings, Settings) and {"-h", "--help"} & set(sys.argv[1:]):
        print(f"Before its own flags, this script takes the run's name: {Path(sys.argv[0]).name} RUN [flags]\n")
        if issubclass(settings, MapSettings):
            own = declared_in(settings).keys() - declared_in(JobSettings).keys()
            print(*(help_for(each) for name, each in declared_in(settings).items() if name in own), "", sep="\n")
        return cast(Job[Any], _OnlyHelp())
    if slot.assigned_gpus() > 1 and "RANK" not in os.environ and not issubclass(settings, MapSettings):
        sys.exit(ranks.launch(slot.assigned_gpus()))
    start_logging(quiet=not ranks.is_main())
    prepare_process()
    ranks.end_with_launcher()
    return Job(settings, task)
