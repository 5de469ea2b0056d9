"""Scores for what a model writes."""

import re
from typing import Any

import numpy as np

from htctune.scores.scoring import SHOWN_CHARACTERS, Answer, Scoring

BANDS = ["chrF 0 to 25", "chrF 25 to 50", "chrF 50 to 75", "chrF 75 to 100"]
MATCHES = {True: "exact match", False: "no match"}


class Texts(Scoring):
    modules = ("sacrebleu",)

    def __init__(self, labels: list[str], settings: Any) -> None:
        from sacrebleu.metrics import CHRF

        super().__init__(labels, settings)
        self.pattern = settings.answer_pattern
        self.chrf = CHRF()

    def outcome(self, truth: str, answer: Answer) -> tuple[int, ...]:
        """Whether it matches, and the counts of characters from which sacreBLEU makes chrF, as in its own bootstrap."""
        guess = answer["prediction"]
        expected = part_that_counts(truth, self.pattern)
        is_exact = expected is not None and expected == part_that_counts(guess, self.pattern)
        (statistics,) = self.chrf._extract_corpus_statistics([guess], [[truth]])
        self.confusion[MATCHES[is_exact], BANDS[min(int(self._chrf(statistics) / 25), 3)]] += 1
        return is_exact, *statistics

    def gravity(self, truth: str, answer: Answer, outcome: Any) -> float | None:
        return None if outcome[0] else -self._chrf(outcome[1:])

    def shown(self, truth: str, answer: Answer, text: str) -> dict[str, Any]:
        return {"truth": truth[:SHOWN_CHARACTERS], "prediction": answer["prediction"][:SHOWN_CHARACTERS]}

    def metrics(self, table: np.ndarray, counts: np.ndarray) -> dict[str, float]:
        matches, *statistics = (counts @ table).tolist()
        return {"exact_match": matches / counts.sum(), "chrf": self._chrf(statistics)}

    def details(self, table: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        return {"order": [*MATCHES.values(), *BANDS]}

    def _chrf(self, statistics: Any) -> float:
        return self.chrf._compute_score_from_stats(statistics).score


def part_that_counts(text: str, pattern: str | None) -> str | None:
    """The pattern's first match, or of that its first group. None if there is none."""
    if not pattern:
        return text.strip()
    found = re.search(pattern, text)
    return next((group for group in found.groups() if group is not None), found[0]).strip() if found else None
