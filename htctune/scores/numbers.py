"""Scores for a number on each text."""

import warnings
from typing import Any

import numpy as np

from htctune.scores.scoring import Answer, Scoring

RANGES = 5  # in place of classes, for the confusion matrix
CODES = (9, 98, 99, 998, 999, 9998, 9999, 99999)  # with either sign, surveys write these for a missing answer
FAR_OUT, FAR_OUT_FOR_A_CODE = 30, 0.3  # times the width of the middle nine tenths


class Numbers(Scoring):
    modules = ("sklearn", "scipy")

    def outcome(self, truth: float, answer: Answer) -> tuple[float, float]:
        return truth, answer["prediction"]

    def gravity(self, truth: float, answer: Answer, outcome: Any) -> float | None:
        return abs(truth - answer["prediction"]) or None

    def metrics(self, table: np.ndarray, counts: np.ndarray) -> dict[str, float]:
        return errors_and_correlations(*np.repeat(table, counts, axis=0).T)

    def details(self, table: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        truths, guesses = np.repeat(table, counts, axis=0).T
        borders = np.unique(np.quantile(truths, np.linspace(0, 1, RANGES + 1)[1:-1], method="lower"))
        names = [*(f"up to {border:.6g}" for border in borders), f"over {borders[-1]:.6g}"]
        ranges = borders.searchsorted(np.stack([truths, guesses], axis=1)).tolist()
        self.confusion.update((names[truth], names[guess]) for truth, guess in sorted(ranges))
        always = errors_and_correlations(truths, np.full_like(truths, truths.mean()))
        baseline = {"always": f"{truths.mean():.6g}", "mse": always["mse"], "mae": always["mae"]}
        return {"baseline": baseline, "order": names}


def outliers(numbers: np.ndarray, which: str = "numbers") -> list[str]:
    """A remark on a code that lies apart from all other numbers, or else on any number that is very far out."""
    ordinary = numbers[~np.isin(np.abs(numbers), CODES)]
    if not len(ordinary):
        return []
    low, middle, high = np.quantile(ordinary, [0.05, 0.5, 0.95], method="nearest")
    gap = FAR_OUT_FOR_A_CODE * (high - low)
    is_apart = (numbers <= ordinary.min() - gap) | (numbers >= ordinary.max() + gap)
    suspects = numbers[is_apart | (np.abs(numbers - middle) >= FAR_OUT * (high - low))]
    if low == high or not len(suspects):
        return []
    furthest = suspects[np.abs(suspects - middle).argmax()]
    return [
        f"Most {which} lie between {low:g} and {high:g}, so {furthest:g} will outweigh them. If it is a code "
        "for a missing value, empty its cells. If not, consider learning the logarithms."
    ]


def errors_and_correlations(truths: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    from scipy.stats import pearsonr, spearmanr
    from sklearn.metrics import mean_absolute_error, mean_squared_error

    scores = dict.fromkeys(["mse", "mae", "pearson", "spearman"], np.nan)
    if np.isfinite(guesses).all():
        scores |= {"mse": mean_squared_error(truths, guesses), "mae": mean_absolute_error(truths, guesses)}
    if len(truths) > 1:
        with warnings.catch_warnings(action="ignore"):  # that equal numbers have no correlation
            scores |= {"pearson": pearsonr(truths, guesses)[0], "spearman": spearmanr(truths, guesses)[0]}
    return {name: float(score) for name, score in scores.items()}
