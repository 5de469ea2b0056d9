"""Scores a test on the rows that the model has not trained on, and says what came of it."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from htctune.data.examples import Example
from htctune.log import score, with_intervals
from htctune.settings import Settings
from htctune.tasks.metrics.bootstrap import Metrics, never_predicted
from htctune.trainer.task_loss import Prediction

OF_AN_EXAMPLE = ("place", "text", "pair", "messages", "options", "group", "id")  # what the metrics read
BASELINE = "baseline_"  # before the name of a metric, as "test_" is


class Scoring:
    def __init__(self, metrics: type[Metrics], classes: list[str], settings: Settings) -> None:
        self.of_unseen, self.of_all = metrics(classes, settings), metrics(classes, settings)
        self.scored = self.left_out = 0

    def add(self, label: Any, prediction: Prediction, example: Example, is_trained_on: bool) -> None:
        self.of_all.add(label, prediction, example)
        if is_trained_on:
            self.left_out += 1
        else:
            self.of_unseen.add(label, prediction, example)
            self.scored += 1

    def add_saved(self, paths: Iterable[Path]) -> None:
        """Adds the rows that `save_row` has written."""
        for path in paths:
            with path.open("rb") as file:
                for label, prediction, example, is_trained_on in map(json.loads, file):
                    self.add(label, prediction, Example(**example), is_trained_on)

    def summary(self, heed_signal: Callable[[], None] = lambda: None) -> dict[str, Any]:
        summary: dict[str, Any] = {"scored": self.scored, "left_out": self.left_out}
        if self.scored:
            summary |= self.of_unseen.summary(heed_signal)
        if self.left_out:
            self.of_all.finish(heed_signal)
            summary["with_left_out"] = self.of_all.scores()
        return summary | {"warnings": list(_warnings(summary))}


def save_row(file: IO[str], label: Any, prediction: Prediction, example: Example, is_trained_on: bool) -> None:
    """Writes a row of a shard down, to be scored once all shards are done."""
    fields = {name: getattr(example, name) for name in OF_AN_EXAMPLE}
    print(json.dumps([label, prediction, fields, is_trained_on], default=str), file=file)


def describe(summary: dict[str, Any]) -> Iterator[str]:
    metrics, baseline, scored = summary.get("metrics", {}), summary.get("baseline", {}), summary.get("scored", 0)
    if (inputs := summary.get("inputs", scored)) < scored:
        yield f"The rows have {inputs:,} different inputs. Each is scored once, against all its references."
    if (groups := summary.get("groups", inputs)) < inputs:
        yield f"The intervals allow for rows that share their text or group: there are {groups:,} such sets."
    for name, line in with_intervals(metrics).items():
        always = baseline.get(name.removeprefix("test_"))
        yield line if always is None else f"{line} Always predicting {baseline['always']!r} gives {score(always)}."
    if summary.get("left_out"):
        yield describe_left_out(summary)


def describe_left_out(summary: dict[str, Any]) -> str:
    scores = ", ".join(
        f"{name} {score(value)}" for name, value in summary["with_left_out"].items() if value is not None
    )
    return (
        f"{summary['scored']:,} rows are scored, and {summary['left_out']:,} that the model has trained on are left "
        f"out. Counting those too would give {scores}, which is not a fair test."
    )


def loses_to_baseline(metrics: dict[str, Any], higher_is_better: dict[str, bool]) -> list[str]:
    """Warns of the test scores in which the model is no better than TF-IDF."""
    lost = []
    for name, is_higher in higher_is_better.items():
        own, other = metrics.get(f"test_{name}"), metrics.get(BASELINE + name)
        if own is not None and other is not None and (own <= other if is_higher else own >= other):
            lost.append(f"{name} ({score(own, 3)} against {score(other, 3)})")
    return [f"The model does not beat the TF-IDF baseline in {', or in '.join(lost)}."] if lost else []


def hint_at_estimate(run: str) -> str:
    return f"Counts of predicted labels are biased. To correct them: htctune estimate {run} --draw 300"


def _warnings(summary: dict[str, Any]) -> Iterator[str]:
    metrics = summary.get("metrics", {})
    if summary["left_out"] and not summary["scored"]:
        yield "There is no test score, since the model has trained on every labelled row."
    if names := [name for name in metrics if metrics.get(f"{name}_low", 0) == metrics.get(f"{name}_high")]:
        yield f"The interval of {' and '.join(names)} has no width. That shows too few rows, and not certainty."
    yield from never_predicted(summary.get("classes", []), "test")
