"""What a model can be trained to do. Each task is one file here, and one line of TASKS."""

from htctune.settings import Settings, flags
from htctune.tasks.causal import Causal
from htctune.tasks.classification import Classification
from htctune.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "causal": Causal,
}


def read_settings(arguments: list[str]) -> Settings:
    """Read `RUN [flags]` for train.py."""
    return flags.read_settings(arguments, TASKS)
