"""Finds numbers among the labels that may be codes for a missing value."""

import numpy as np

# Surveys and instruments write these for a missing value, with either sign.
UNSIGNED_CODES = (7, 8, 9, 77, 88, 97, 98, 99, 99.9, 777, 888, 997, 998, 999, 999.9, 9998, 9999, 9999.9, 99999)
CODES = (-1, *UNSIGNED_CODES, *(-code for code in UNSIGNED_CODES))
FAR_OUT, FAR_OUT_FOR_A_CODE = 30, 0.3  # times the width of the middle nine tenths


def outliers(numbers: np.ndarray, which: str = "numbers") -> list[str]:
    """Warns of a code that lies apart from all other numbers, or else of any number that is very far out."""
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
    """Marks the sorted values that a gap separates from the ordinary ones. On a scale from 1 to 9, none does."""
    steps = np.diff(values, prepend=values[0])
    leap = max(gap, 1.5 * steps[1:].min(initial=np.inf))
    groups = np.cumsum(steps > leap)
    lowest, highest = groups[values.searchsorted([ordinary.min(), ordinary.max()])]
    return (groups < lowest) | (groups > highest)
