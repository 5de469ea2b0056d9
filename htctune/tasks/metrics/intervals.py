"""Makes a score's 95% interval from its values in resamples of the rows, and a mean's from those of its runs."""

from collections.abc import Iterator

import numpy as np

TAIL = 0.025

Interval = tuple[float, float, float]  # a score, and the low and the high end of its 95% interval


def resampled_counts(outcomes: np.ndarray, groups: np.ndarray, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Draws whole groups with replacement, and counts each outcome. Both arrays hold a number from 0 for each row."""
    generator, counts, count = np.random.default_rng(seed), np.bincount(outcomes), groups.max() + 1
    for _ in range(resamples):
        if count == len(groups):  # each row stands alone, and this is far quicker
            yield generator.multinomial(count, counts / count)
        else:
            draws = np.bincount(generator.integers(count, size=count), minlength=count)
            yield np.bincount(outcomes, draws[groups]).astype(int)


def percentile_interval(values: list[float], groups: int) -> tuple[float, float]:
    """Takes the middle of the values, and more than 95% of them if the groups are few (Hesterberg's correction)."""
    from scipy.special import ndtr

    tail = ndtr(-student(groups))
    low, high = np.quantile(values, [tail, 1 - tail])
    return float(low), float(high)


def proportion_interval(score: float, values: list[float], rows: int, groups: int) -> tuple[float, float]:
    """Gives the exact binomial interval, for the number of independent rows that would vary as much as the values.

    This is Korn and Graubard's method. Unlike percentiles, it still has a width near a perfect score.
    """
    from scipy.special import betaincinv, ndtri

    variance = np.var(values) * (student(groups) / ndtri(TAIL)) ** 2 if groups > 1 else 0
    size = min(score * (1 - score) / variance, rows) if variance > 1e-12 and 0 < score < 1 else groups
    # A few mistakes cannot show how much the rows of a group are alike. So until there are many, assume the worst.
    evidence = min(score, 1 - score) * groups
    if size > groups:
        size = (evidence + 1) / (evidence / size + 1 / groups)
    right, wrong = score * size, (1 - score) * size
    low = betaincinv(right, wrong + 1, TAIL) if right else 0
    high = betaincinv(right + 1, wrong, 1 - TAIL) if wrong else 1
    return float(low), float(high)


def over_folds(folds: list[Interval]) -> Interval:
    """Gives the mean over folds. Their rows differ, so their errors partly cancel."""
    scores, lows, highs = np.array(folds).T
    mean = scores.mean()
    below, above = (np.linalg.norm(ends - scores) / len(folds) for ends in (lows, highs))
    return float(mean), float(mean - below), float(mean + above)


def over_runs(runs: list[Interval]) -> Interval:
    """Gives the mean over runs that were scored on the same rows.

    More runs do not make those rows any more typical, so the runs' own margins stay. The margin of Student's t for the
    differences between the runs is added, as independent errors add up.
    """
    mean, low, high = np.mean(runs, axis=0)
    margin = margin_between_runs(np.array(runs)[:, 0])
    return float(mean), float(mean - np.hypot(mean - low, margin)), float(mean + np.hypot(high - mean, margin))


def margin_between_runs(scores: np.ndarray) -> float:
    from scipy.special import stdtrit

    count = len(scores)
    return stdtrit(count - 1, 1 - TAIL) * scores.std(ddof=1) / np.sqrt(count) if count > 1 else 0


def student(groups: int) -> float:
    """Gives the number of the bootstrap's standard deviations that a 95% interval needs on each side."""
    from scipy.special import stdtrit

    freedom = max(groups - 1, 1)
    return float(np.sqrt(groups / freedom) * stdtrit(freedom, 1 - TAIL))
