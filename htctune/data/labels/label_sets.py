"""Collects and checks labels where a row can have any number of them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from htctune.data.examples import Example
from htctune.data.labels.collecting import Labels
from htctune.data.labels.spans import WIDENED
from htctune.errors import UserError
from htctune.settings import Settings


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

    def counts(self) -> dict[str, int]:
        return self.seen | ({"(no label)": self.rows[0]} if self.rows[0] else {})

    def check(self) -> None:
        if len(self.seen) < 2 or self.rows.keys() in ({0}, {len(self.seen)}):
            raise UserError(
                "--task multi_label needs two or more labels, and rows that differ in them. Part a cell's labels as in "
                "a;b, or name columns of 0 and 1 with --label_columns. For one label, give --task classification."
            )
        super().check()

    def refuse_doubtful(self, settings: Settings, conflict: str) -> None:
        super().refuse_doubtful(settings, conflict)
        if conflict and self.rows.keys() == {1}:
            raise UserError(
                f"Each row has one label, and {conflict}. Give each text one row, with all its labels as in a;b."
            )


@dataclass
class TagKinds(SeveralLabels):
    """What stands after the B- and I- of tags, or the whole tags if they mark no entities."""

    tagged: int = 0  # rows
    widened: list[str] = field(default_factory=list)  # the places of those with a span that cuts a word

    @staticmethod
    def declared(names: list[str] | None) -> None:
        """Returns None, since a data set names its tags, and not their kinds."""

    def learn(self, example: Example) -> None:
        super().learn(example)
        self.tagged += bool(example.labels)
        self.widened += [example.place] * (WIDENED in example.remarks)

    def check(self) -> None:
        if not self.seen:
            raise UserError("Every word has the tag O, so there is no entity to learn. Are these the right columns?")

    def refuse_doubtful(self, settings: Settings, conflict: str) -> None:
        if len(self.widened) > 1 + self.tagged / 4:
            raise UserError(
                f"{self.widened[0]}: a span begins or ends inside a word, as in {len(self.widened):,} of "
                f"{self.tagged:,} rows. Offsets count characters from 0, and the end is not part of the span. "
                "If parts of words are meant, give --word_pattern '\\S'."
            )


def _for_each_label(example: Example, check: Callable[[Example], None]) -> None:
    for index, label in enumerate(example.labels):
        single = replace(example, label=label)
        check(single)
        example.labels[index] = str(single.label)  # it may have been respelt
