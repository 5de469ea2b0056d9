# ruff: noqa: F401
"""Fine-tune on HTCondor pools, where an eviction costs nothing. docs/api.md explains each of these names.

Three lines give any Trainer script staging, exact resume and the exit codes that train.sub expects:

    import htctune
    job = htctune.start()
    job.train(trainer)  # in place of trainer.train()
"""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and mypy
    from htctune.api.finding import find_model_and_data, find_model_and_input, task_of
    from htctune.api.predicting import load_predictor, read_input, write_predictions
    from htctune.api.starting import Job, start
    from htctune.api.training import exporter, load_data, load_model, training_arguments
    from htctune.data.examples import Example
    from htctune.errors import UserError
    from htctune.models.heads import Head
    from htctune.settings.declarations import Settings, setting
    from htctune.settings.mapping import MapSettings
    from htctune.settings.prediction import PredictionSettings
    from htctune.storage.archive import fingerprint
    from htctune.tasks import TASKS, Task
    from htctune.tasks.metrics.bootstrap import Metrics
    from htctune.trainer.token_budget import TokenBudgetTrainer

# A name is imported at its first use. So `import htctune` is quick, and the command needs no torch.
_NAMES_BY_MODULE = {
    "api.starting": ["Job", "start"],
    "api.finding": ["find_model_and_data", "find_model_and_input", "task_of"],
    "api.training": ["exporter", "load_data", "load_model", "training_arguments"],
    "api.predicting": ["load_predictor", "read_input", "write_predictions"],
    "trainer.token_budget": ["TokenBudgetTrainer"],
    "settings.declarations": ["Settings", "setting"],
    "settings.prediction": ["PredictionSettings"],
    "settings.mapping": ["MapSettings"],
    "tasks": ["TASKS", "Task"],
    "tasks.metrics.bootstrap": ["Metrics"],
    "models.heads": ["Head"],
    "data.examples": ["Example"],
    "errors": ["UserError"],
    "storage.archive": ["fingerprint"],
}
LACKS_PACKAGES = "htctune needs xxhash and python-dotenv. `htctune submit` sends them along, or install them with pip."
__all__ = [name for names in _NAMES_BY_MODULE.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            if not (importlib.util.find_spec("xxhash") and importlib.util.find_spec("dotenv")):
                print(f"Error: {LACKS_PACKAGES}", file=sys.stderr)
                sys.exit(2)
            return getattr(importlib.import_module(f"htctune.{module}"), name)
    raise AttributeError(f"htctune has no name {name!r}. docs/api.md lists those that it has.")
