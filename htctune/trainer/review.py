"""Takes a last look at the validation rows: how sure the scores are, and whether the model has finished learning."""

import math
from collections.abc import Callable
from typing import Any

from accelerate.utils import gather_object

from htctune.log import score
from htctune.resume.extras import Review

CLEAR_GAIN = 0.03  # as a fraction of the score


def review(trainer: Any, metrics: dict[str, float], heed_signal: Callable[[], None]) -> Review:
    """`metrics` are the validation scores of the weights that the model now has."""
    task, result = trainer.task, Review()
    if isinstance(trainer.eval_dataset, dict | None) or not trainer.is_encoded_by_task(trainer.eval_dataset):
        return result
    result.warnings += _still_improving(trainer.state.log_history, task, metrics)
    if task.generates:
        return result

    rows: list[Any] = []
    for batch in trainer.evaluation_batches():
        heed_signal()
        for part in trainer.without_gradients(batch["rows"], task.scored_with_groups):
            rows += part
    in_order = sorted(gather_object(rows), key=lambda row: row[-1])  # so any number of GPUs draws the same resamples
    intervals, warnings = task.review(in_order, heed_signal)
    for name, (value, low, high) in intervals.items():
        if math.isclose(metrics.get(f"eval_{name}", math.nan), value, rel_tol=1e-3):  # or a hook has taken that name
            result.intervals |= {f"eval_{name}_low": low, f"eval_{name}_high": high}
    result.warnings += warnings
    return result


def _still_improving(history: list[dict[str, Any]], task: Any, metrics: dict[str, float]) -> list[str]:
    """Warns if the last third of the run has brought a clear gain, and its end the lowest loss.

    Either alone happens by chance, or because the learning rate falls.
    """
    name, is_higher_better = f"eval_{task.main_metric()}", task.directions()[task.main_metric()]
    evaluations = [event for event in history if {name, "eval_loss"} <= event.keys() and event["step"]]
    earlier = [event for event in evaluations if event["step"] <= evaluations[-1]["step"] * 2 / 3]
    if not earlier or evaluations[-1]["eval_loss"] != metrics.get("eval_loss"):
        return []
    then, now = earlier[-1], evaluations[-1]
    gain = (now[name] - then[name]) * (1 if is_higher_better else -1)
    if not (gain > CLEAR_GAIN * abs(then[name]) and now["eval_loss"] <= min(each["eval_loss"] for each in evaluations)):
        return []
    return [
        f"The model was still improving at its end: {name} went from {score(then[name])} at step {then['step']} to "
        f"{score(now[name])}. A new run with a higher --num_train_epochs may do better."
    ]
