"""Metrics for generated text."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from htctune.data.examples import Example
from htctune.settings import Settings
from htctune.tasks.metrics.bootstrap import SHOWN_CHARACTERS, Metrics
from htctune.trainer.task_loss import Prediction

BANDS = ["chrF 0 to 25", "chrF 25 to 50", "chrF 50 to 75", "chrF 75 to 100"]
MATCHES = {True: "exact match", False: "no match"}


class Texts(Metrics):
    higher_is_better: ClassVar = {"exact_match": True, "chrf": True}
    proportions = ("exact_match",)
    ranges: ClassVar = {"chrf": (0, 100)}
    modules = ("sacrebleu",)

    def __init__(self, classes: list[str], settings: Settings) -> None:
        super().__init__(classes, settings)
        from sacrebleu.metrics import CHRF

        self.pattern = settings.answer_pattern
        self.chrf = CHRF()
        self.inputs: dict[str, tuple[list[str], Prediction, Example]] = {}

    def add(self, label: str, prediction: Prediction, example: Example) -> None:
        """Collects the references of each input. They may be anywhere in the file, so `finish` does the scoring."""
        key = repr([example.text, example.messages, example.options])
        references, _, _ = self.inputs.setdefault(key, ([], prediction, example))
        references.append(final_answer(label))

    def finish(self, heed_signal: Callable[[], None]) -> None:
        for references, prediction, example in self.inputs.values():
            heed_signal()
            super().add(references, {"prediction": final_answer(prediction["prediction"])}, example)
        self.inputs.clear()

    def outcome(self, label: list[str], prediction: Prediction) -> tuple[int, ...]:
        """Notes whether the text matches a reference, and the counts of characters from which sacreBLEU makes chrF."""
        predicted = prediction["prediction"]
        expected = {part_that_counts(reference, self.pattern) for reference in label} - {None}
        is_exact = part_that_counts(predicted, self.pattern) in expected
        (statistics,) = self.chrf._extract_corpus_statistics([predicted], [[reference] for reference in label])
        self.confusion[MATCHES[is_exact], BANDS[min(int(self._chrf(statistics) / 25), 3)]] += 1
        return is_exact, *statistics

    def severity(self, label: list[str], prediction: Prediction, outcome: Any) -> float | None:
        return None if outcome[0] else -self._chrf(outcome[1:])

    def shown(self, label: list[str], prediction: Prediction) -> dict[str, Any]:
        return {"truth": label[0][:SHOWN_CHARACTERS], "prediction": prediction["prediction"][:SHOWN_CHARACTERS]}

    def weighted(self, table: np.ndarray, counts: np.ndarray) -> dict[str, float]:
        matches, *statistics = (counts @ table).tolist()
        return {"exact_match": matches / counts.sum(), "chrf": self._chrf(statistics)}

    def details(self, table: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        return {"order": [*MATCHES.values(), *BANDS], "inputs": self.rows}

    def _chrf(self, statistics: Any) -> float:
        return self.chrf._compute_score_from_stats(statistics).score


def final_answer(text: str) -> str:
    """Removes the reasoning. A text that stops in the middle of it has no answer."""
    _, has_reasoned, answer = text.rpartition("</think>")
    if has_reasoned:
        return answer.strip()
    return "" if text.lstrip().startswith("<think>") else text


def part_that_counts(text: str, pattern: str | None) -> str | None:
    """Finds the pattern's first match, and returns its first group if it has one."""
    if not pattern:
        return text.strip()
    found = re.search(pattern, text)
    return next((group for group in found.groups() if group is not None), found[0]).strip() if found else None
