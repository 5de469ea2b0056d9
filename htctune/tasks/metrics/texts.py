"""Metrics for generated text."""

import re
from typing import Any, ClassVar

import numpy as np

from htctune.settings import Settings
from htctune.tasks.metrics.bootstrap import SHOWN_CHARACTERS, Metrics
from htctune.trainer.task_loss import Prediction

BANDS = ["chrF 0 to 25", "chrF 25 to 50", "chrF 50 to 75", "chrF 75 to 100"]
MATCHES = {True: "exact match", False: "no match"}


class Texts(Metrics):
    higher_is_better: ClassVar = {"exact_match": True, "chrf": True}
    modules = ("sacrebleu",)

    def __init__(self, classes: list[str], settings: Settings) -> None:
        super().__init__(classes, settings)
        from sacrebleu.metrics import CHRF

        self.pattern = settings.answer_pattern
        self.chrf = CHRF()

    def outcome(self, label: str, prediction: Prediction) -> tuple[int, ...]:
        """Notes whether the text matches, and the counts of characters from which sacreBLEU makes chrF."""
        predicted = prediction["prediction"]
        expected = part_that_counts(label, self.pattern)
        is_exact = expected is not None and expected == part_that_counts(predicted, self.pattern)
        (statistics,) = self.chrf._extract_corpus_statistics([predicted], [[label]])
        self.confusion[MATCHES[is_exact], BANDS[min(int(self._chrf(statistics) / 25), 3)]] += 1
        return is_exact, *statistics

    def severity(self, label: str, prediction: Prediction, outcome: Any) -> float | None:
        return None if outcome[0] else -self._chrf(outcome[1:])

    def shown(self, label: str, prediction: Prediction) -> dict[str, Any]:
        return {"truth": label[:SHOWN_CHARACTERS], "prediction": prediction["prediction"][:SHOWN_CHARACTERS]}

    def weighted(self, table: np.ndarray, counts: np.ndarray) -> dict[str, float]:
        matches, *statistics = (counts @ table).tolist()
        return {"exact_match": matches / counts.sum(), "chrf": self._chrf(statistics)}

    def details(self, table: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        return {"order": [*MATCHES.values(), *BANDS]}

    def _chrf(self, statistics: Any) -> float:
        return self.chrf._compute_score_from_stats(statistics).score


def part_that_counts(text: str, pattern: str | None) -> str | None:
    """Finds the pattern's first match, and returns its first group if it has one."""
    if not pattern:
        return text.strip()
    found = re.search(pattern, text)
    return next((group for group in found.groups() if group is not None), found[0]).strip() if found else None
