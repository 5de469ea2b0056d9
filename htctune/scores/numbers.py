"""Scores for a number on each text."""

import warnings
from typing import Any

import numpy as np

from htctune.scores.scoring import Answer, Scoring

RANGES = 5  # in place of classes, for the confusion matrix
# Surveys and instruments write these for a missing value, with either sign.
UNSIGNED_CODES = (7, 8, 9, 77, 88, 97, 98, 99, 99.9, 777, 888, 997, 998, 999, 999.9, 9998, 9999, 9999.9, 99999)
CODES = (-1, *UNSIGNED_CODES, *(-code for code in UNSIGNED_CODES))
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
    ordinary = numbers[~np.isin(numbers, CODES)]
    if not len(ordinary):
        return []
    low, middle, high = np.quantile(ordinary, [0.05, 0.5, 0.95], method="nearest")
    values = np.unique(numbers).astype(float)
    is_suspect = _lies_apart(values, ordinary, FAR_OUT_FOR_A_CODE * (high - low))
    if low < high:
        is_suspect |= np.abs(values - middle) >= FAR_OUT * (high - low)
        is_suspect |= (values < 0) & (ordinary.min() > 0)
    if not is_suspect.any():
        return []
    furthest = max(values[is_suspect], key=lambda value: abs(value - middle))
    return [
        f"Most {which} lie between {low:g} and {high:g}, and {furthest:g} stands apart. If it is a code "
        "for a missing value, empty its cells. If not, consider learning the logarithms."
    ]


def _lies_apart(values: np.ndarray, ordinary: np.ndarray, gap: float) -> np.ndarray:
    """Which of the sorted values a leap parts from the ordinary ones. On a scale from 1 to 9, no leap parts the 9."""
    steps = np.diff(values, prepend=values[0])
    leap = max(gap, 1.5 * steps[1:].min(initial=np.inf))
    groups = np.cumsum(steps > leap)
    lowest, highest = groups[values.searchsorted([ordinary.min(), ordinary.max()])]
    return (groups < lowest) | (groups > highest)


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
