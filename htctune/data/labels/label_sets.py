"""Collects and checks labels where a row can have any number of them."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from htctune.data.examples import Example
from htctune.data.labels.collecting import MISSING, Labels
from htctune.errors import UserError


class SeveralLabels(Labels):
    def learn(self, example: Example) -> None:
        _for_each_label(example, super().learn)

    def require(self, example: Example) -> None:
        _for_each_label(example, super().require)

    def _refuse_lists(self) -> None:
        """Does nothing: the lists have been taken apart, so a comma that is left belongs to a label."""


@dataclass
class Topics(SeveralLabels):
    """The labels of whole texts."""

    rows: Counter[int] = field(default_factory=Counter)  # by how many labels they have

    def learn(self, example: Example) -> None:
        super().learn(example)
        self.rows[len(set(example.labels))] += 1

    def check(self) -> None:
        if len(self.seen) < 2 or self.rows.keys() in ({0}, {len(self.seen)}):
            raise UserError(
                "--task multi_label needs two or more labels, and rows that differ in them. Part a cell's labels as in "
                "a;b, or name columns of 0 and 1 with --label_columns. For one label, give --task classification."
            )
        super().check()
        if self.rows.keys() == {1}:
            self.warnings.append(
                "Each row has exactly one label. If a text has a row for each of its labels, join them as in a;b. "
                "If it can have only one, give --task classification."
            )
        for label, place in self.places.items():
            if label.casefold() in (*MISSING, "character(0)"):
                self.warnings.append(f"{place}: {label!r} counts as a label. If it means that none applies, empty it.")
            parts = re.split(r"\s*[/+&]\s*", label)
            if len(parts) > 1 and all(part in self.places for part in parts):
                self.warnings.append(f"{place}: {label!r} counts as one label. For several, write {';'.join(parts)}.")
        if self.rows[0]:
            self.warnings.append(f"{self.rows[0]:,} row(s) have no label, and teach the model that none applies.")
        if unused := [label for label in self.seen if label not in self.places]:
            self.warnings.append(f"No training row has the label(s) {', '.join(map(repr, unused[:8]))}.")


class EntityKinds(SeveralLabels):
    """What stands after the B- and I- of tags."""

    @staticmethod
    def declared(names: list[str] | None) -> None:
        """Returns None, since a data set names its tags, and not their kinds."""

    def check(self) -> None:
        if not self.seen:
            raise UserError("Every word has the tag O, so there is no entity to learn. Are these the right columns?")
        self.warnings = list(self._warnings())


def _for_each_label(example: Example, check: Callable[[Example], None]) -> None:
    for index, label in enumerate(example.labels):
        single = replace(example, label=label)
        check(single)
        example.labels[index] = str(single.label)  # it may have been respelt
