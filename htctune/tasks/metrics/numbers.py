"""Metrics for a number on each text."""

import warnings
from typing import Any, ClassVar

import numpy as np

from htctune.tasks.metrics.bootstrap import Metrics

RANGES = 5  # in place of classes, for the confusion matrix


class Numbers(Metrics):
    modules = ("sklearn", "scipy")

    higher_is_better: ClassVar = {"mse": False, "mae": False, "pearson": True, "spearman": True}
    ranges: ClassVar = {"mse": (0, np.inf), "mae": (0, np.inf), "pearson": (-1, 1), "spearman": (-1, 1)}

    def compute(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        return errors_and_correlations(labels, predictions)

    def details(self, table: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
        labels, predictions = np.repeat(table, counts, axis=0).T
        borders = np.unique(np.quantile(labels, np.linspace(0, 1, RANGES + 1)[1:-1], method="lower"))
        names = [*(f"up to {border:.6g}" for border in borders), f"over {borders[-1]:.6g}"]
        ranges = borders.searchsorted(np.stack([labels, predictions], axis=1)).tolist()
        self.confusion.update((names[label], names[predicted]) for label, predicted in sorted(ranges))
        always = errors_and_correlations(labels, np.full_like(labels, labels.mean()))
        baseline = {"always": f"{labels.mean():.6g}", "mse": always["mse"], "mae": always["mae"]}
        return {"baseline": baseline, "order": names}


def errors_and_correlations(labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    from scipy.stats import pearsonr, spearmanr
    from sklearn.metrics import mean_absolute_error, mean_squared_error

    scores = dict.fromkeys(["mse", "mae", "pearson", "spearman"], np.nan)
    if np.isfinite(predictions).all():
        scores |= {"mse": mean_squared_error(labels, predictions), "mae": mean_absolute_error(labels, predictions)}
    if len(labels) > 1:
        with warnings.catch_warnings(action="ignore"):  # that equal numbers have no correlation
            scores |= {"pearson": pearsonr(labels, predictions)[0], "spearman": spearmanr(labels, predictions)[0]}
    return {name: float(score) for name, score in scores.items()}
