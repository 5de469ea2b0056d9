"""Joins the tests of a setting's seeds and folds, so that the page shows the setting, and not one run of it."""

from collections import Counter
from statistics import mean
from typing import Any

from htctune.tasks.metrics.bootstrap import MISTAKES

MAX_CLASSES = 25  # of a confusion matrix


def pooled(tests: list[dict[str, Any]]) -> dict[str, Any]:
    """The classes get their mean scores, and the confusions their sums."""
    lines: dict[str, list[dict[str, Any]]] = {}
    cells: Counter[tuple[str, str]] = Counter()
    for test in tests:
        for line in test.get("classes", []):
            lines.setdefault(line["label"], []).append(line)
        cells.update({(truth, guess): count for truth, guess, count in test["confusion"]})
    classes = [
        {name: label if name == "label" else mean(line[name] for line in each) for name in each[0]}
        for label, each in lines.items()
    ]
    shared = [remark for remark in tests[0].get("remarks", []) if all(remark in test["remarks"] for test in tests)]
    joined = {"runs": len(tests), "classes": classes, "remarks": shared, "mistakes": _mistakes(tests)}
    return tests[0] | joined | _matrix(cells, [*tests[0].get("order", []), *lines])


def _mistakes(tests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Puts first the rows that are among the worst of the most runs. The user's id stands in for the line."""
    ranked = sorted(((rank, each) for test in tests for rank, each in enumerate(test["mistakes"])), key=lambda x: x[0])
    worst = {each["place"]: each for _, each in reversed(ranked)}
    mistakes = [worst[place] for place, _ in Counter(each["place"] for _, each in ranked).most_common(MISTAKES)]
    left_out = "place" if all("id" in each for each in mistakes) else "id"
    return [{name: value for name, value in each.items() if name != left_out} for each in mistakes]


def _matrix(cells: Counter[tuple[str, str]], order: list[str]) -> dict[str, Any]:
    """Returns the confusion matrix or, where that would not fit a page, its largest cells off the diagonal."""
    truths, guesses = (
        sorted(set(side), key=lambda name: order.index(name) if name in order else len(order))
        for side in (list(zip(*cells, strict=True)) or [(), ()])
    )
    if len(set(truths + guesses)) <= MAX_CLASSES:
        return {"guesses": guesses, "matrix": {truth: [cells[truth, each] for each in guesses] for truth in truths}}
    return {"confusions": [(*pair, count) for pair, count in cells.most_common() if pair[0] != pair[1]][:MAX_CLASSES]}
