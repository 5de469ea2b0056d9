"""What a model can be trained to do. Each task is one file here."""

from collections.abc import Iterable

from htctune.tasks.causal import Causal
from htctune.tasks.classification import Classification
from htctune.tasks.multi_label import MultiLabel
from htctune.tasks.regression import Regression
from htctune.tasks.seq2seq import Seq2Seq
from htctune.tasks.task import Task
from htctune.tasks.token_classification import TokenClassification

# By the name that --task takes. The first is the default.
TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Causal, MultiLabel, Regression, TokenClassification, Seq2Seq)
}


def main_metrics(names: Iterable[str | None]) -> list[str]:
    """Lists these tasks' main metrics as run.json calls them. The loss comes last, since every run has one."""
    metrics = dict.fromkeys(f"eval_{TASKS[name].main_metric()}" for name in names if name in TASKS)
    return [
        *(metric for metric in metrics if metric not in ("eval_accuracy", "eval_loss")),
        "eval_accuracy",
        "eval_loss",
    ]
