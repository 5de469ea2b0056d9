"""Scores for entities. One counts if its kind and both its ends are right."""

from collections import Counter
from typing import Any

import numpy as np

from htctune.data.tags import entities_in
from htctune.scores.classes import NONE
from htctune.scores.scoring import Answer, Scoring, class_scores


class Entities(Scoring):
    modules = ("seqscore",)

    def outcome(self, truth: list[str], answer: Answer) -> tuple[int, int, int]:
        """How many entities were found, wrongly added, and missed."""
        true, guessed = _kinds_by_span(truth), _kinds_by_span(answer["prediction"])
        self.confusion.update((true.get(span, NONE), guessed.get(span, NONE)) for span in true | guessed)
        found = len(true.items() & guessed.items())
        return found, len(guessed) - found, len(true) - found

    def gravity(self, truth: list[str], answer: Answer, outcome: Any) -> float | None:
        return outcome[1] + outcome[2] or None

    def shown(self, truth: list[str], answer: Answer, text: str) -> dict[str, Any]:
        def named(tags: list[str]) -> list[str]:
            kinds = _kinds_by_span(tags).items()
            return [f"{kind}: {' '.join(answer['words'][span.start : span.stop])}" for span, kind in kinds]

        return {"truth": named(truth), "prediction": named(answer["prediction"])}

    def metrics(self, table: np.ndarray, counts: np.ndarray) -> dict[str, float]:
        from seqscore.scoring import ClassificationScore

        found, added, missed = (counts @ table).tolist()
        score = ClassificationScore(true_pos=found, false_pos=added, false_neg=missed)
        return {"f1": score.f1, "precision": score.precision, "recall": score.recall}

    def details(self, table: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        true: Counter[str] = Counter()
        predicted: Counter[str] = Counter()
        for (truth, guess), count in self.confusion.items():
            true[truth] += count
            predicted[guess] += count
        lines = [class_scores(kind, self.confusion[kind, kind], true[kind], predicted[kind]) for kind in self.labels]
        return {"classes": lines}


def _kinds_by_span(tags: list[str]) -> dict[range, str]:
    return dict(zip(*entities_in(tags, "", []), strict=True))
