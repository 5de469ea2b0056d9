"""What the settings need to know of a task. `htctune.Task` builds on this class."""

from collections.abc import Mapping
from typing import ClassVar

from htctune.settings.declarations import Settings


class TaskFacts:
    name: ClassVar[str]  # as --task takes it
    default_model: ClassVar[str] = "sentence-transformers/all-MiniLM-L6-v2"
    multilingual_model: ClassVar[str] = "FacebookAI/xlm-roberta-base"  # to suggest for text in another script
    sample: ClassVar[str | None] = None  # the data file to use if none is named
    own_settings: ClassVar[tuple[str, ...]] = ()  # these are refused with a task that does not list them
    min_steps: ClassVar[int] = 150  # for which few rows get more epochs

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @classmethod
    def summary(cls) -> str:
        return (cls.__doc__ or "").partition("\n")[0]

    @classmethod
    def directions(cls) -> dict[str, bool]:
        """Says for each validation metric whether a higher value is better."""
        return {"loss": False}

    @classmethod
    def main_metric(cls) -> str:
        """Names the metric by which runs are compared: the first one after the loss."""
        return [*cls.directions(), "loss"][1]

    @classmethod
    def watched_metric(cls) -> str:
        """Names the metric that chooses the best model, unless --metric_for_best_model names another."""
        return cls.main_metric()


Tasks = Mapping[str, type[TaskFacts]]  # by name
