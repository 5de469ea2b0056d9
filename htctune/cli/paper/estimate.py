"""`htctune estimate`: each class's proportion in a corpus, or the mean of its numbers, corrected with true labels."""

import heapq
import random
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from htctune.cli.paper.label_checks import SeenLabels
from htctune.cli.paper.predictions import Predictions, find_predictions, own_cells, required_cell, warn
from htctune.cli.paper.sample import FEWEST_LABELS, SampleTexts, read_sample, trained_on
from htctune.cli.paper.spellings import Spellings, as_id, as_list
from htctune.cli.paper.tables import Result
from htctune.data.columns import fold, is_label_role
from htctune.data.corpus.items import ID_COLUMN
from htctune.data.formats.writers import write_records
from htctune.data.rows import cell_text
from htctune.errors import UserError
from htctune.tasks.metrics.corrected import Unlabelled, corrected_mean
from htctune.tasks.regression import Regression

MOST_GROUPS = 1000
MEAN = "mean"
NO_GROUP = "(empty)"
LEGEND = (
    "'counted' comes from the predictions alone, and is biased. 'estimate' corrects it with {labels:,} true labels, by "
    "prediction-powered inference. 'low' and 'high' are the ends of its 95% interval."
)


@dataclass
class Group:
    """A row's values are its number, or 1 for each of its classes."""

    sample: list[tuple[dict[str, float], dict[str, float]]] = field(default_factory=list)  # true and predicted
    rows: int = 0  # outside the sample
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    squares: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def count(self, values: dict[str, float]) -> None:
        self.rows += 1
        for name, value in values.items():
            self.sums[name] += value
            self.squares[name] += value**2

    def line(self, name: str, is_proportion: bool) -> dict[str, float | None]:
        labels, predictions = (np.array([pair[side].get(name, 0.0) for pair in self.sample]) for side in (0, 1))
        mean = self.sums[name] / max(self.rows, 1)
        rest = Unlabelled(self.rows, mean, max(self.squares[name] / max(self.rows, 1) - mean**2, 0))
        counted = (self.sums[name] + predictions.sum()) / (self.rows + len(labels))
        ends = corrected_mean(labels, predictions, rest, is_proportion) if len(labels) >= FEWEST_LABELS else [None] * 3
        return {"counted": float(counted)} | dict(zip(("estimate", "low", "high"), ends, strict=True))

    def seems_chosen(self, name: str) -> bool:
        """Tells whether the sample has far more or fewer rows with this prediction than chance would give it."""
        from scipy.stats import hypergeom

        found, size = sum(name in predicted for _, predicted in self.sample), len(self.sample)
        chance = hypergeom(self.rows + size, round(self.sums[name]) + found, size)
        return min(chance.cdf(found), chance.sf(found - 1)) < 1e-6


def estimate(name: str, labels_file: Path, id_column: str, by: str | None, encoding: str, **flags: Any) -> Result:
    corpus, spellings, group_names = _one_corpus(name, flags), Spellings(), Spellings()
    sample = read_sample(corpus, labels_file, id_column, encoding)
    texts, seen = SampleTexts(sample), SeenLabels(corpus)
    groups: defaultdict[str | None, Group] = defaultdict(Group)
    matched: dict[str, tuple[Group, Any]] = {}
    trained = 0
    for row in corpus:
        key = as_id(required_cell(row, id_column), row.place)
        if key in matched:
            raise UserError(
                f"{row.place}: an earlier row has the {id_column} {key!r} too. Name a column of unique ids."
            )
        texts.see(key, corpus.example_of(row))
        if corpus.is_trained_on(row):
            trained += 1
            if key in sample:
                raise trained_on(sample[key].place)
            continue
        group = groups[group_names.of(cell_text(required_cell(row, by), row.place).strip() or NO_GROUP) if by else None]
        if len(groups) > MOST_GROUPS:
            raise UserError(f"{by} has over {MOST_GROUPS:,} different values. Give --by a column such as the year.")
        if (prediction := spellings.of(corpus.prediction_of(row))) is None:
            raise UserError(f"{row.place}: the prediction is no number.")
        seen.see_prediction(prediction, row.place)
        if key in sample:
            matched[key] = group, prediction
        else:
            group.count(_values(prediction))
    texts.refuse_mixed_up_ids(id_column)
    for key, (place, label, _) in sample.items():
        if key not in matched:
            raise UserError(
                f"{place}: {name} has no prediction for the {id_column} {key!r}. Is the sample of that corpus?"
            )
        seen.see_label(label := spellings.of(label), place)
        group, prediction = matched[key]
        group.sample.append((_values(label), _values(prediction)))

    seen.refuse_doubtful()
    seen.refuse_other_spellings()
    has_classes = not isinstance(corpus.task, Regression)
    names = sorted(spellings.values(), key=_in_order) if has_classes else [MEAN]
    for text in _doubts(groups, names if has_classes else [], {*seen.predicted, *corpus.classes}, by):
        warn(text)
    lines = [
        {"group": value, "label": each} | groups[value].line(each, has_classes)
        for value in sorted(groups, key=_in_order)
        for each in names
    ]
    left_out = {"that the model has trained on": trained, "without a prediction": corpus.unpredicted}
    without = "".join(f" The {rows:,} row(s) {which} are left out." for which, rows in left_out.items() if rows)
    return Result(lines, LEGEND.format(labels=len(sample)) + without, has_one_scale=True)


def draw(name: str, size: int, target: Path, id_column: str | None, seed: int, **flags: Any) -> str:
    """Writes a random sample without the predictions, which would sway whoever labels it."""
    corpus, generator = _one_corpus(name, flags), random.Random(seed)
    if target.exists():
        raise UserError(f"{target} exists already. Give --to another name.")
    if target.suffix not in (".csv", ".jsonl"):
        raise UserError("Give --to a name that ends in .csv or .jsonl.")
    rows = heapq.nsmallest(size, (row for row in corpus if not corpus.is_trained_on(row)), lambda _: generator.random())
    if len(rows) < size:
        raise UserError(f"{name} has only {len(rows):,} rows that can be drawn.")
    if id_column and len({as_id(required_cell(row, id_column), row.place) for row in rows}) < size:
        raise UserError(f"Several rows have the same {id_column}. Name a column of unique ids.")
    labels = [column for role, column in corpus.task.columns()[0].items() if is_label_role(role)]
    hidden = {fold(prefix + label) for label in labels for prefix in ("", "input_")}
    columns = dict.fromkeys(column for row in rows for column in own_cells(row) if fold(column) not in hidden)
    records = ({column: row.record.get(column) for column in columns} | dict.fromkeys(labels, "") for row in rows)
    try:
        write_records(target, records, [*columns, *labels])
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}.") from None
    id_column = id_column or next(filter(ID_COLUMN.search, columns), "COLUMN")
    command = ["htctune", "estimate", name, "--labels_file", str(target), "--id_column", id_column]
    command += [word for flag, value in flags.items() if value is not None for word in (f"--{flag}", value)]
    return (
        f"Wrote {size:,} random rows to {target}. Fill in {' and '.join(map(repr, labels))} from the top, "
        f"without sorting the rows, and delete those that you do not reach. Then run:\n{shlex.join(command)}"
    )


def _one_corpus(name: str, flags: dict[str, Any]) -> Predictions:
    corpus, *others = find_predictions(name, of_a_corpus=True, **flags)
    if others:
        raise UserError(f"{name} names several runs. Name one.")
    return corpus


def _values(label: Any) -> dict[str, float]:
    if isinstance(label, float):
        return {MEAN: label}
    return dict.fromkeys(as_list(label), 1.0)


def _doubts(groups: dict[str | None, Group], classes: list[str], predicted: set[str], by: str | None) -> Iterator[str]:
    sizes = {value: len(group.sample) for value, group in groups.items()}
    if few := [
        f"{value!r} has {sizes[value]}" for value in sorted(sizes, key=_in_order) if sizes[value] < FEWEST_LABELS
    ]:
        yield f"A {by} with too few labels, under {FEWEST_LABELS}, gets no estimate: {', '.join(few)}."
    if unknown := [name for name in classes if name not in predicted]:
        yield f"The model never predicts these labels of the sample: {', '.join(map(repr, unknown))}. Is that a typo?"
    if odd := [name for name in classes if any(group.sample and group.seems_chosen(name) for group in groups.values())]:
        yield f"The sample does not look random, by its share of {odd[0]!r}. If it is not, the estimates are wrong."


def _in_order(text: str | None) -> list:
    """Sorts 9 before 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", text or "")]
