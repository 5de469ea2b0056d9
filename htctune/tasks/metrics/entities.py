"""Metrics for entities. One counts if its kind and both its ends are right. With --tagging words, each word is one."""

from collections import Counter
from typing import Any, ClassVar

import numpy as np

from htctune.data.labels.tags import entities_in
from htctune.settings import Settings
from htctune.tasks.metrics.bootstrap import Metrics, class_scores
from htctune.tasks.metrics.classes import NONE
from htctune.trainer.task_loss import Prediction


class Entities(Metrics):
    higher_is_better: ClassVar = {"f1": True, "precision": True, "recall": True}
    proportions = ("accuracy", "f1", "precision", "recall")
    modules = ("seqscore",)

    def __init__(self, classes: list[str], settings: Settings) -> None:
        super().__init__(classes, settings)
        self.is_by_word = settings.tagging == "words"

    def outcome(self, label: list[str], prediction: Prediction) -> tuple[int, int, int]:
        """Counts the entities that were found, wrongly added, and missed."""
        true, predicted = self._kinds_by_span(label), self._kinds_by_span(prediction["prediction"])
        self.confusion.update((true.get(span, NONE), predicted.get(span, NONE)) for span in true | predicted)
        found = len(true.items() & predicted.items())
        return found, len(predicted) - found, len(true) - found

    def severity(self, label: list[str], prediction: Prediction, outcome: Any) -> float | None:
        return outcome[1] + outcome[2] or None

    def shown(self, label: list[str], prediction: Prediction) -> dict[str, Any]:
        def named(tags: list[str]) -> list[str]:
            kinds = self._kinds_by_span(tags).items()
            return [f"{kind}: {' '.join(prediction['words'][span.start : span.stop])}" for span, kind in kinds]

        return {"truth": named(label), "prediction": named(prediction["prediction"])}

    def weighted(self, table: np.ndarray, counts: np.ndarray) -> dict[str, float]:
        from seqscore.scoring import ClassificationScore

        found, added, missed = (counts @ table).tolist()
        score = ClassificationScore(true_pos=found, false_pos=added, false_neg=missed)
        if self.is_by_word:  # where precision and recall are the accuracy too
            return {"accuracy": score.recall, "f1": score.f1}
        return {"f1": score.f1, "precision": score.precision, "recall": score.recall}

    def trials(self, table: np.ndarray, counts: np.ndarray) -> dict[str, float]:
        found, added, missed = (counts @ table).tolist()
        if self.is_by_word:
            return dict.fromkeys(["accuracy", "f1"], found + missed)
        return {"f1": found + added + missed, "precision": found + added, "recall": found + missed}

    def details(self, table: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        true: Counter[str] = Counter()
        predicted: Counter[str] = Counter()
        for (kind, predicted_kind), count in self.confusion.items():
            true[kind] += count
            predicted[predicted_kind] += count
        lines = [class_scores(kind, self.confusion[kind, kind], true[kind], predicted[kind]) for kind in self.classes]
        return {"classes": lines}

    def _kinds_by_span(self, tags: list[str]) -> dict[range, str]:
        if self.is_by_word:
            return {range(index, index + 1): tag for index, tag in enumerate(tags)}
        return dict(zip(*entities_in(tags, ""), strict=True))
