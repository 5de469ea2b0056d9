"""Corrects the mean of a corpus's predictions with a random sample of true labels.

This is prediction-powered inference with a tuned weight, or PPI++ (Angelopoulos, Duchi and Zrnic, 2023).
A class's proportion is the mean of 1 for that class and 0 for all others.
"""

from dataclasses import dataclass

import numpy as np

from htctune.tasks.metrics.intervals import TAIL, Interval


@dataclass
class Unlabelled:
    """All that is needed of the predictions outside the sample."""

    rows: int
    mean: float
    variance: float


def corrected_mean(labels: np.ndarray, predictions: np.ndarray, rest: Unlabelled, is_proportion: bool) -> Interval:
    from scipy.special import ndtri, stdtrit

    size, weight = len(labels), _weight(labels, predictions, rest)
    errors = labels - weight * predictions
    estimate = weight * rest.mean + errors.mean()
    variance = errors.var(ddof=2) / size + weight**2 * rest.variance / max(rest.rows, 1)
    if not is_proportion:
        margin = stdtrit(size - 2, 1 - TAIL) * np.sqrt(variance)
        return float(estimate), float(estimate - margin), float(estimate + margin)

    # A good model's mistakes may be too rare to be in the sample. So count one more in each direction.
    variance += 2 * (weight / size) ** 2
    share = float(np.clip(estimate, 0, 1))
    # Wilson's interval, for the number of labels that would be as sure without any predictions.
    extra = ndtri(TAIL) ** 2 / max(size, share * (1 - share) / variance if variance else 0)
    centre, margin = share + extra / 2, np.sqrt(extra * share * (1 - share) + extra**2 / 4)
    return share, max(float(centre - margin) / (1 + extra), 0), min(float(centre + margin) / (1 + extra), 1)


def _weight(labels: np.ndarray, predictions: np.ndarray, rest: Unlabelled) -> float:
    """Finds how far to trust the predictions, from 0 to 1. At 0, the estimate is that of the sample alone."""
    size, rows = len(labels), len(labels) + rest.rows
    between = size * rest.rows / rows * (predictions.mean() - rest.mean) ** 2
    variance = (size * predictions.var() + rest.rows * rest.variance + between) / (rows - 1)
    covariance = np.mean((labels - labels.mean()) * (predictions - predictions.mean()))
    return float(np.clip(covariance * rest.rows / (rows * variance), 0, 1)) if variance > 0 else 0.0
