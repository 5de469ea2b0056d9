"""Scores for one label on each text, and for any number of them."""

from collections import Counter
from itertools import product
from typing import Any

import numpy as np

from htctune.scores.scoring import Answer, Scoring, class_scores

NONE = "(none)"  # in a confusion matrix


class OneLabel(Scoring):
    def __init__(self, labels: list[str], settings: Any) -> None:
        super().__init__(labels, settings)
        self.numbers = {label: number for number, label in enumerate(labels)}

    def outcome(self, truth: str, answer: Answer) -> tuple[int, int]:
        self.confusion[truth, answer["prediction"]] += 1
        return self.numbers[truth], self.numbers[answer["prediction"]]

    def gravity(self, truth: str, answer: Answer, outcome: Any) -> float | None:
        return None if truth == answer["prediction"] else answer["score"]

    def metrics(self, table: np.ndarray, counts: np.ndarray) -> dict[str, float]:
        """Macro F1 is over the classes that occur as a truth or a guess."""
        from sklearn.metrics import f1_score

        (truths, guesses), counts = table[counts > 0].T, counts[counts > 0]
        return {
            "accuracy": np.average(truths == guesses, weights=counts),
            "macro_f1": f1_score(truths, guesses, average="macro", sample_weight=counts),
        }

    def details(self, table: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        truths, guesses = table.T
        right, true, predicted = (
            np.bincount(numbers, weights, len(self.labels)).astype(int).tolist()
            for numbers, weights in ((truths, counts * (truths == guesses)), (truths, counts), (guesses, counts))
        )
        commonest = int(np.argmax(true))
        always = np.stack([truths, np.full_like(truths, commonest)], axis=1)
        return {
            "classes": list(map(class_scores, self.labels, right, true, predicted)),
            "baseline": {"always": self.labels[commonest]} | self.metrics(always, counts),
        }


class LabelSets(Scoring):
    def outcome(self, truth: list[str], answer: Answer) -> tuple[tuple[str, ...], ...]:
        guess = answer["prediction"]
        missed, added = sorted(set(truth) - set(guess)), sorted(set(guess) - set(truth))
        self.confusion.update((label, label) for label in truth if label in guess)
        if missed or added:
            self.confusion.update(product(missed or [NONE], added or [NONE]))
        return tuple(truth), tuple(guess)

    def gravity(self, truth: list[str], answer: Answer, outcome: Any) -> float | None:
        scores = dict(zip(answer["prediction"], answer["score"], strict=True))
        wrong = [score for label, score in scores.items() if label not in truth]
        return None if scores.keys() == set(truth) else max(wrong, default=0.0)

    def table(self) -> list[Any]:
        return [self._marks(side) for side in zip(*self.outcomes, strict=True)]

    def metrics(self, table: list[Any], counts: np.ndarray) -> dict[str, float]:
        """As in training, macro F1 is over all of the model's labels."""
        right, true, predicted = self._sums(table, counts)
        each = [line["f1"] for line in map(class_scores, self.labels, right, true, predicted)]
        return {"micro_f1": class_scores("", sum(right), sum(true), sum(predicted))["f1"], "macro_f1": np.mean(each)}

    def details(self, table: list[Any], counts: np.ndarray) -> dict[str, Any]:
        right, true, predicted = self._sums(table, counts)
        commonest = Counter(dict(zip(self.labels, true, strict=True))).most_common(1)[0][0]
        always = [table[0], self._marks([[commonest]] * len(counts))]
        return {
            "classes": list(map(class_scores, self.labels, right, true, predicted)),
            "baseline": {"always": commonest} | self.metrics(always, counts),
        }

    def _marks(self, label_sets: Any) -> Any:
        from sklearn.preprocessing import MultiLabelBinarizer

        return MultiLabelBinarizer(classes=self.labels, sparse_output=True).fit_transform(label_sets)

    def _sums(self, table: list[Any], counts: np.ndarray) -> list[list[int]]:
        truths, guesses = table
        return [(counts @ marks).tolist() for marks in (truths.multiply(guesses), truths, guesses)]
