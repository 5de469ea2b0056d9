"""The defaults that follow from the data and the model. docs/defaults.md gives the rules, and how well they do."""

import math
from typing import Any

from htctune.settings.declarations import Settings
from htctune.settings.task_facts import TaskFacts

MIN_EPOCHS, MAX_EPOCHS = 3, 20
RATES = {25e6: 2e-4, 60e6: 1e-4, 200e6: 5e-5, 2e9: 2e-5, math.inf: 1e-5}  # for models of up to that many weights
T5_FAMILY = ("t5", "mt5", "umt5", "longt5")


def defaults_for(task: TaskFacts, rows: int, config: Any, has_new_head: bool) -> dict[str, Any]:
    """Works out the defaults for a run on that many rows, of the model with that config."""
    defaults: dict[str, Any] = {"learning_rate": learning_rate(config, is_lora=task.settings.lora_rank > 0)}
    if task.settings.trainer.get("max_steps", -1) < 0:
        defaults["num_train_epochs"] = epochs(task, rows)
    defaults["warmup_steps"] = steps(task, rows) // 10
    if "fit_head" in task.own_settings:
        defaults["fit_head"] = has_new_head
    return defaults


def learning_rate(config: Any, is_lora: bool) -> float:
    text = config.get_text_config()
    size = 12 * getattr(text, "num_hidden_layers", 12) * getattr(text, "hidden_size", 768) ** 2  # without embeddings
    rate = next(rate for limit, rate in RATES.items() if size < limit)
    if config.model_type in T5_FAMILY:  # whose weights are several times as large as other models'
        rate *= 5
    return round(min(max(5 * rate, 2e-4), 1e-3) if is_lora else rate, 6)


def epochs(task: TaskFacts, rows: float) -> float:
    needed = math.ceil(task.min_steps / _steps_in_epoch(task.settings, rows))
    return task.settings.trainer.get("num_train_epochs", min(max(needed, MIN_EPOCHS), MAX_EPOCHS))


def steps(task: TaskFacts, rows: float) -> int:
    given = task.settings.trainer.get("max_steps", -1)
    return given if given > 0 else math.ceil(epochs(task, rows) * _steps_in_epoch(task.settings, rows))


def _steps_in_epoch(settings: Settings, rows: float) -> int:
    return math.ceil(rows / settings.batch_size)
