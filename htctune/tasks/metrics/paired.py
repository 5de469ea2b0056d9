"""Gives the difference between two models' scores on the same rows, with its 95% interval."""

import numpy as np

from htctune.tasks.metrics.bootstrap import RESAMPLES, SEED, Metrics
from htctune.tasks.metrics.intervals import margin_between_runs, percentile_interval, resampled_counts, student


def differences(a: list[Metrics], b: list[Metrics]) -> list[dict]:
    """Each side has counted the same rows, once for each of its seeds. Both are scored on the same resamples."""
    names, groups = np.unique(a[0].row_groups, return_inverse=True)
    sides = [[(run, run.table(), np.array(run.row_outcomes)) for run in side] for side in (a, b)]
    metrics = list(a[0].higher_is_better)

    def scores(weights: np.ndarray) -> list[np.ndarray]:
        """Gives for each side a table of its runs and metrics."""
        found = [
            [run.weighted(table, np.bincount(outcomes, weights).astype(int)) for run, table, outcomes in side]
            for side in sides
        ]
        return [np.array([[run[name] for name in metrics] for run in side]) for side in found]

    drawn = map(scores, resampled_counts(np.arange(len(groups)), groups, RESAMPLES, SEED))
    resamples = np.array([of_a.mean(0) - of_b.mean(0) for of_a, of_b in drawn])
    of_a, of_b = scores(np.ones(len(groups)))
    trials = a[0].trials(sides[0][0][1], np.bincount(sides[0][0][2]))
    lines = []
    for index, name in enumerate(metrics):
        runs_a, runs_b, values = of_a[:, index], of_b[:, index], resamples[:, index]
        difference = runs_a.mean() - runs_b.mean()
        if name in a[0].proportions:
            # Rows on which the models disagree may be too rare to have come up. So count one more for each side.
            size = min(trials.get(name, len(groups)), len(names))
            below = above = student(len(names)) * np.sqrt(values.var() + 2 / size**2)
        else:
            low, high = percentile_interval(list(values[~np.isnan(values)]) or [np.nan], len(names))
            below, above = difference - low, high - difference
        of_seeds = np.hypot(margin_between_runs(runs_a), margin_between_runs(runs_b))
        least, most = a[0].range_of(name)
        low, high = difference - np.hypot(below, of_seeds), difference + np.hypot(above, of_seeds)
        numbers = runs_a.mean(), runs_b.mean(), difference, max(low, least - most), min(high, most - least)
        line = zip(("a", "b", "difference", "low", "high"), map(float, numbers), strict=True)
        lines.append({"metric": name} | dict(line))
    return lines
