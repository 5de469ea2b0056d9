"""Metrics for one label on each text, and for any number of them."""

from collections import Counter
from itertools import product
from typing import Any, ClassVar

import numpy as np

from htctune.settings import Settings
from htctune.tasks.metrics.bootstrap import Metrics, class_scores, trials_of_mean
from htctune.trainer.task_loss import Prediction

NONE = "(none)"  # in a confusion matrix


class OneLabel(Metrics):
    higher_is_better: ClassVar = {"accuracy": True, "macro_f1": True}
    proportions = ("accuracy", "macro_f1")

    def __init__(self, classes: list[str], settings: Settings) -> None:
        super().__init__(classes, settings)
        self.numbers = {name: number for number, name in enumerate(classes)}

    def outcome(self, label: str, prediction: Prediction) -> tuple[int, int]:
        self.confusion[label, prediction["prediction"]] += 1
        return self.numbers[label], self.numbers[prediction["prediction"]]

    def weighted(self, table: np.ndarray, counts: np.ndarray) -> dict[str, float]:
        """Computes both metrics. Macro F1 is over the classes that occur as a label or as a prediction."""
        right, true, predicted = map(np.array, self._sums(table, counts))
        occurs = true + predicted > 0
        return {
            "accuracy": right.sum() / true.sum(),
            "macro_f1": np.mean(2 * right[occurs] / (true + predicted)[occurs]),
        }

    def trials(self, table: np.ndarray, counts: np.ndarray) -> dict[str, float]:
        return {"macro_f1": trials_of_mean(self._sums(table, counts)[1])}

    def _sums(self, table: np.ndarray, counts: np.ndarray) -> list[list[int]]:
        """Counts for each class how often it is predicted rightly, is the label, and is predicted."""
        labels, predictions = table.T
        sides = (labels, counts * (labels == predictions)), (labels, counts), (predictions, counts)
        return [np.bincount(numbers, weights, len(self.classes)).astype(int).tolist() for numbers, weights in sides]

    def details(self, table: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        right, true, predicted = self._sums(table, counts)
        commonest = int(np.argmax(true))
        always = np.stack([table[:, 0], np.full(len(table), commonest)], axis=1)
        return {
            "classes": list(map(class_scores, self.classes, right, true, predicted)),
            "baseline": {"always": self.classes[commonest]} | self.weighted(always, counts),
        }


class LabelSets(Metrics):
    higher_is_better: ClassVar = {"micro_f1": True, "macro_f1": True}
    proportions = ("micro_f1", "macro_f1")
    modules = ("sklearn",)

    def outcome(self, label: list[str], prediction: Prediction) -> tuple[tuple[str, ...], ...]:
        predicted = prediction["prediction"]
        missed, added = sorted(set(label) - set(predicted)), sorted(set(predicted) - set(label))
        self.confusion.update((name, name) for name in label if name in predicted)
        if missed or added or not label:
            self.confusion.update(product(missed or [NONE], added or [NONE]))
        return tuple(label), tuple(predicted)

    def severity(self, label: list[str], prediction: Prediction, outcome: Any) -> float | None:
        scores = dict(zip(prediction["prediction"], prediction["score"], strict=True))
        wrong = [score for name, score in scores.items() if name not in label]
        return None if scores.keys() == set(label) else max(wrong, default=0.0)

    def table(self) -> list[Any]:
        return [self._marks(side) for side in zip(*self.outcomes, strict=True)]

    def weighted(self, table: list[Any], counts: np.ndarray) -> dict[str, float]:
        """Computes both metrics. Macro F1 is over all of the model's labels."""
        right, true, predicted = self._sums(table, counts)
        each = [line["f1"] for line in map(class_scores, self.classes, right, true, predicted)]
        return {"micro_f1": class_scores("", sum(right), sum(true), sum(predicted))["f1"], "macro_f1": np.mean(each)}

    def trials(self, table: list[Any], counts: np.ndarray) -> dict[str, float]:
        right, true, predicted = self._sums(table, counts)
        return {"micro_f1": sum(true) + sum(predicted) - sum(right), "macro_f1": trials_of_mean(true)}

    def details(self, table: list[Any], counts: np.ndarray) -> dict[str, Any]:
        right, true, predicted = self._sums(table, counts)
        commonest = Counter(dict(zip(self.classes, true, strict=True))).most_common(1)[0][0]
        always = [table[0], self._marks([[commonest]] * len(counts))]
        return {
            "classes": list(map(class_scores, self.classes, right, true, predicted)),
            "baseline": {"always": commonest} | self.weighted(always, counts),
        }

    def _marks(self, label_sets: Any) -> Any:
        from sklearn.preprocessing import MultiLabelBinarizer

        return MultiLabelBinarizer(classes=self.classes, sparse_output=True).fit_transform(label_sets)

    def _sums(self, table: list[Any], counts: np.ndarray) -> list[list[int]]:
        labels, predictions = table
        return [(counts @ marks).tolist() for marks in (labels.multiply(predictions), labels, predictions)]
