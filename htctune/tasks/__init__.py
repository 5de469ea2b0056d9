"""What a model can be trained to do. Each task is one file here, and one line of TASKS."""

from collections.abc import Iterable

from htctune.settings import Settings, flags
from htctune.tasks.causal import Causal
from htctune.tasks.classification import Classification
from htctune.tasks.multi_label import MultiLabel
from htctune.tasks.regression import Regression
from htctune.tasks.seq2seq import Seq2Seq
from htctune.tasks.task import Task
from htctune.tasks.token_classification import TokenClassification

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "causal": Causal,
    "multi_label": MultiLabel,
    "regression": Regression,
    "token_classification": TokenClassification,
    "seq2seq": Seq2Seq,
}


def main_metrics(names: Iterable[str | None]) -> list[str]:
    """As run.json calls them, for runs of these tasks. The loss comes last, since every run has one."""
    metrics = dict.fromkeys(f"eval_{TASKS[name].main_metric}" for name in names if name in TASKS)
    return [
        *(metric for metric in metrics if metric not in ("eval_accuracy", "eval_loss")),
        "eval_accuracy",
        "eval_loss",
    ]


def read_settings(arguments: list[str]) -> Settings:
    """Read `RUN [flags]` for train.py."""
    return flags.read_settings(arguments, TASKS)
