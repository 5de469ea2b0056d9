"""What a trainer can tell `job.train`, beyond what Trainer's own interface says."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Review:
    intervals: dict[str, float] = field(default_factory=dict)  # such as eval_accuracy_low and eval_accuracy_high
    warnings: list[str] = field(default_factory=list)


class TrainerExtras:
    """TokenBudgetTrainer implements these. A stock Trainer does without."""

    scores_of_guessing: dict[str, float]  # at the last evaluation; early stopping waits until they are beaten

    def review(self, metrics: dict[str, float], heed_signal: Callable[[], None]) -> Review:
        """Judges the weights that are about to be delivered, whose validation scores are `metrics`."""
        raise NotImplementedError

    def device_state(self) -> list[Any]:
        """Returns what the trainer has learnt about its kind of GPU, such as how many tokens fit."""
        raise NotImplementedError

    def restore_device_state(self, state: list[Any]) -> None:
        raise NotImplementedError
