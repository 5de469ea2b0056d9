"""What a trainer can tell `job.train`, beyond what Trainer's own interface says."""

from typing import Any


class TrainerExtras:
    """TokenBudgetTrainer implements these. A stock Trainer does without."""

    scores_of_guessing: dict[str, float]  # at the last evaluation; early stopping waits until they are beaten

    def device_state(self) -> list[Any]:
        """Returns what the trainer has learnt about its kind of GPU, such as how many tokens fit."""
        raise NotImplementedError

    def restore_device_state(self, state: list[Any]) -> None:
        raise NotImplementedError
