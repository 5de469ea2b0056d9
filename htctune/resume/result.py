"""What `job.train` returns."""

from typing import Any

from htctune.storage.record import is_number


class TrainResult(dict[str, float]):
    """A dictionary of the final evaluation's metrics, with the attributes of what `trainer.train()` returns."""

    def __init__(self, evaluation: dict[str, float], state: Any, unlogged_loss: float, seconds: float) -> None:
        super().__init__(evaluation)
        self.global_step: int = state.global_step
        self.training_loss = _mean_loss(state, unlogged_loss)
        training = {"train_loss": self.training_loss, "train_runtime": seconds, "epoch": state.epoch}
        self.metrics: dict[str, float] = evaluation | training


def _mean_loss(state: Any, unlogged_loss: float) -> float:
    """Returns the mean loss over the whole run. Trainer's own covers only the last start."""
    total, logged_step = unlogged_loss, 0
    for event in state.log_history:
        if "loss" in event:
            if is_number(event["loss"]):  # fp16 skips a step whose loss overflows
                total += event["loss"] * (event["step"] - logged_step)
            logged_step = event["step"]
    return total / max(state.global_step, 1)
