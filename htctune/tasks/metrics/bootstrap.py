"""What all metrics share: counting rows, the bootstrap, the confusion matrix, and the worst mistakes."""

import heapq
from array import array
from collections import Counter
from collections.abc import Callable, Hashable
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np

from htctune.data.examples import Example
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.tasks.metrics.intervals import Interval, percentile_interval, proportion_interval, resampled_counts
from htctune.trainer.task_loss import Prediction

SEED, RESAMPLES = 0, 1000
MISTAKES, SHOWN_CHARACTERS = 10, 300
MAX_CELLS = 2500  # of a confusion matrix that goes into run.json
RARE = 3  # a class with fewer rows than this may go without a prediction by chance


class Metrics:
    """Scores predictions, for validation and for the test alike. A subclass defines `higher_is_better` and `compute`.

    Rows with the same outcome are only counted, and the bootstrap draws new counts.
    """

    higher_is_better: ClassVar[dict[str, bool]] = {}  # for each metric. The first is the task's main one.
    proportions: ClassVar[tuple[str, ...]] = ()  # the metrics that lie between 0 and 1
    ranges: ClassVar[dict[str, tuple[float, float]]] = {}  # of the others, where they have one
    modules: ClassVar[tuple[str, ...]] = ()  # of the libraries that it needs

    def __init__(self, classes: list[str], settings: Settings) -> None:
        self.require_libraries()
        self.classes = classes
        self.outcomes: Counter[Any] = Counter()
        self.confusion: Counter[tuple[str, str]] = Counter()  # by label and prediction
        self.mistakes: list[tuple[float, int, dict[str, Any]]] = []  # a heap
        self.rows = 0
        self.numbers_of_outcomes: dict[Hashable, int] = {}
        self.row_outcomes, self.row_groups = array("I"), array("Q")  # for the bootstrap

    @classmethod
    def require_libraries(cls) -> None:
        if missing := [name for name in cls.modules if not find_spec(name)]:
            raise UserError(f"This task's metrics need {missing[0]}. Build the image again, or run `make install`.")

    @classmethod
    def range_of(cls, name: str) -> tuple[float, float]:
        return (0, 1) if name in cls.proportions else cls.ranges.get(name, (-np.inf, np.inf))

    def compute(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        """Computes the metrics from the rows' true labels and their predictions."""
        raise NotImplementedError

    # The kit's own metrics override these, to be quicker and to say more.

    def outcome(self, label: Any, prediction: Prediction) -> Hashable:
        """Reduces a row to what the metrics need to know of it."""
        if isinstance(label, str) != isinstance(prediction["prediction"], str):
            raise UserError(f"decode gave {prediction['prediction']!r}, but the labels are like {label!r}. Convert it.")
        return label, prediction["prediction"]

    def table(self) -> Any:
        """Arranges the different outcomes for `weighted`."""
        return np.array(list(self.outcomes))

    def weighted(self, table: Any, counts: np.ndarray) -> dict[str, float]:
        """Computes the metrics as if each outcome had come that many times."""
        scores = self.compute(*np.repeat(table, counts, axis=0).T)
        if missing := self.higher_is_better.keys() - scores.keys():
            raise UserError(f"higher_is_better lists {min(missing)}, but compute gives {', '.join(scores)}.")
        return scores

    def trials(self, table: Any, counts: np.ndarray) -> dict[str, float]:
        """Says of how many things a proportion is, where that is not the rows. Recall is of the true entities."""
        return {}

    def finish(self, heed_signal: Callable[[], None]) -> None:
        """Counts the rows that `add` has only collected."""

    def severity(self, label: Any, prediction: Prediction, outcome: Any) -> float | None:
        """Says how bad a mistake is. A right prediction gives None."""
        if label == prediction["prediction"]:
            return None
        return prediction.get("score", 0.0) if isinstance(label, str) else abs(label - prediction["prediction"])

    def shown(self, label: Any, prediction: Prediction) -> dict[str, Any]:
        """Describes a mistake for the report."""
        return {"truth": label} | {name: prediction[name] for name in ("prediction", "score") if name in prediction}

    def details(self, table: Any, counts: np.ndarray) -> dict[str, Any]:
        """Adds tables for run.json and the report."""
        return {}

    # What validation and the test call

    def count(self, label: Any, prediction: Prediction, group: int = 0) -> Hashable:
        self.rows += 1
        outcome = self.outcome(label, prediction)
        self.outcomes[outcome] += 1
        self.row_outcomes.append(self.numbers_of_outcomes.setdefault(outcome, len(self.numbers_of_outcomes)))
        self.row_groups.append(group)
        return outcome

    def add(self, label: Any, prediction: Prediction, example: Example) -> None:
        """Counts a test row, and keeps it if it is among the worst mistakes."""
        outcome = self.count(label, prediction, group_key(example))
        if (severity := self.severity(label, prediction, outcome)) is not None:
            mistake = {"id": example.id[:SHOWN_CHARACTERS]} if example.id else {}
            mistake |= {"place": example.place, "text": example.as_text()[:SHOWN_CHARACTERS]}
            mistake |= self.shown(label, prediction)
            keep = heapq.heappush if len(self.mistakes) < MISTAKES else heapq.heappushpop
            keep(self.mistakes, (severity, -self.rows, mistake))

    def scores(self) -> dict[str, float]:
        return {name: float(score) for name, score in self.weighted(*self._counted()).items()}

    def intervals(self, heed_signal: Callable[[], None]) -> dict[str, Interval]:
        table, counts = self._counted()
        names, groups = np.unique(self.row_groups, return_inverse=True)
        resamples = []
        for drawn in resampled_counts(np.array(self.row_outcomes), groups, RESAMPLES, SEED):
            heed_signal()  # with many rows, these take longer than an eviction allows
            resamples.append(self.weighted(table, drawn))
        intervals, trials = {}, self.trials(table, counts)
        for name, value in self.scores().items():
            values = [each[name] for each in resamples if not np.isnan(each[name])] or [np.nan]
            if name in self.proportions:
                size = max(round(trials.get(name, self.rows)), 1)
                intervals[name] = (
                    value,
                    *proportion_interval(value, values, max(size, self.rows), min(size, len(names))),
                )
            else:
                intervals[name] = value, *percentile_interval(values, len(names))
        return intervals

    def tables(self) -> dict[str, Any]:
        return self.details(*self._counted())

    def summary(self, heed_signal: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Gives the test's scores with their 95% intervals, and its details."""
        self.finish(heed_signal)
        metrics: dict[str, float] = {}
        for name, (value, low, high) in self.intervals(heed_signal).items():
            metrics |= {f"test_{name}": value, f"test_{name}_low": low, f"test_{name}_high": high}
        details = self.tables() | {"groups": len(np.unique(self.row_groups))}
        return {"metrics": metrics} | details | {"confusion": self._cells(), "mistakes": self._worst()}

    def _counted(self) -> tuple[Any, np.ndarray]:
        return self.table(), np.array(list(self.outcomes.values()))

    def _cells(self) -> list[list[Any]]:
        largest = dict(self.confusion.most_common(MAX_CELLS))
        return [[*pair, count] for pair, count in self.confusion.items() if pair in largest]

    def _worst(self) -> list[dict[str, Any]]:
        return [mistake for _, _, mistake in sorted(self.mistakes, reverse=True)]


def group_key(example: Example) -> int:
    """Gives the same number to rows that depend on each other: those of one group, or else those of one input."""
    from htctune.data.splits import hold_out  # which imports pyarrow, too slow for every command

    keys = hold_out.read_keys(hold_out.keys_of(example))[0]
    return int(keys[hold_out.GROUP if example.group else hold_out.QUESTION])


def never_predicted(classes: list[dict[str, Any]], role: str) -> list[str]:
    """Warns of the lines in a table of classes that have true rows, and no prediction."""
    names = [repr(line["label"]) for line in classes if line["true"] >= RARE and not line["predicted"]]
    listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
    advice = "More rows of such a class would help, or --class_weights balanced."
    return [f"The model never predicts {listed} on the {role} rows. {advice}"] if names else []


def trials_of_mean(sizes: Any) -> float:
    """Gives the size of one sample that is as sure as the mean of proportions with these sizes, such as macro F1."""
    sizes = np.array([size for size in sizes if size] or [1])
    return len(sizes) ** 2 / (1 / sizes).sum()


def class_scores(label: str, right: int, rows: int, predicted: int) -> dict[str, Any]:
    """Makes a line of the table of classes. What would divide by zero counts as 0, as in scikit-learn."""
    scores = {
        "precision": right / (predicted or 1),
        "recall": right / (rows or 1),
        "f1": 2 * right / (rows + predicted or 1),
    }
    return {"label": label} | scores | {"true": rows, "predicted": predicted}
