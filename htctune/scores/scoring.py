"""What all kinds of score share: the bootstrap, the confusion matrix, and the worst mistakes."""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import numpy as np

SEED, RESAMPLES = 0, 1000
MISTAKES, SHOWN_CHARACTERS = 10, 300
MAX_CELLS = 2500  # of a confusion matrix that goes into run.json

Answer = dict[str, Any]  # a row's `prediction`, and what the task adds, such as a `score`


class Scoring:
    """Keeps no text. Rows that came out alike are only counted, and a resample draws new counts."""

    modules: ClassVar[tuple[str, ...]] = ("sklearn",)  # of the libraries that it needs

    def __init__(self, labels: list[str], settings: Any) -> None:
        self.labels = labels
        self.outcomes: Counter[Any] = Counter()
        self.confusion: Counter[tuple[str, str]] = Counter()  # by truth and guess
        self.mistakes: list[tuple[float, int, dict[str, Any]]] = []  # a heap
        self.rows = 0

    def outcome(self, truth: Any, answer: Answer) -> Hashable:
        """All that the metrics need to know of a row."""
        raise NotImplementedError

    def gravity(self, truth: Any, answer: Answer, outcome: Any) -> float | None:
        """How bad a mistake is. None if the answer is right."""
        raise NotImplementedError

    def table(self) -> Any:
        """The different outcomes, in the form that `metrics` takes."""
        return np.array(list(self.outcomes))

    def metrics(self, table: Any, counts: np.ndarray) -> dict[str, float]:
        """As if each outcome had come that many times."""
        raise NotImplementedError

    def details(self, table: Any, counts: np.ndarray) -> dict[str, Any]:
        """For run.json and the report."""
        return {}

    def add(self, truth: Any, answer: Answer, place: str, text: str) -> None:
        self.rows += 1
        outcome = self.outcome(truth, answer)
        self.outcomes[outcome] += 1
        if (gravity := self.gravity(truth, answer, outcome)) is not None:
            mistake = {"place": place, "text": text[:SHOWN_CHARACTERS]} | self.shown(truth, answer, text)
            keep = heapq.heappush if len(self.mistakes) < MISTAKES else heapq.heappushpop
            keep(self.mistakes, (gravity, -self.rows, mistake))

    def shown(self, truth: Any, answer: Answer, text: str) -> dict[str, Any]:
        return {"truth": truth} | {name: answer[name] for name in ("prediction", "score") if name in answer}

    def summary(self, heed_signal: Callable[[], None] = lambda: None) -> dict[str, Any]:
        table, counts = self.table(), np.array(list(self.outcomes.values()))
        generator = np.random.default_rng(SEED)
        resamples = []
        for _ in range(RESAMPLES):
            heed_signal()  # with many rows, these take longer than an eviction allows
            resamples.append(self.metrics(table, generator.multinomial(self.rows, counts / self.rows)))
        metrics: dict[str, float] = {}
        for name, value in self.metrics(table, counts).items():
            values = [each[name] for each in resamples if not np.isnan(each[name])] or [np.nan]
            low, high = np.percentile(values, [2.5, 97.5])
            metrics |= {f"test_{name}": float(value), f"test_{name}_low": float(low), f"test_{name}_high": float(high)}
        details = self.details(table, counts)
        return {"metrics": metrics} | details | {"confusion": self._cells(), "mistakes": self._worst()}

    def _cells(self) -> list[list[Any]]:
        largest = dict(self.confusion.most_common(MAX_CELLS))
        return [[*pair, count] for pair, count in self.confusion.items() if pair in largest]

    def _worst(self) -> list[dict[str, Any]]:
        return [mistake for _, _, mistake in sorted(self.mistakes, reverse=True)]


def class_scores(label: str, right: int, rows: int, predicted: int) -> dict[str, Any]:
    """A line of the table of classes. What would divide by zero counts as 0, as in scikit-learn."""
    scores = {
        "precision": right / (predicted or 1),
        "recall": right / (rows or 1),
        "f1": 2 * right / (rows + predicted or 1),
    }
    return {"label": label} | scores | {"true": rows, "predicted": predicted}
