"""Collects and checks the labels of a task that has classes."""

import re
import shlex
import unicodedata
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Self

from htctune.data.examples import Example
from htctune.data.formats.list_cells import BRACKETED
from htctune.data.labels.missing import marks_among, refuse_marks
from htctune.data.rows import Row, cell_text
from htctune.errors import UserError
from htctune.settings import Settings

MAX_LABELS = 10_000
MAX_LABEL_CHARACTERS = 200
MAX_SCORES = 10  # as many as half stars have; more fractions than that are no classes
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
JOINT = re.compile(r"\s+and\s+|\s*[^\w\s]+\s*|[\s_]+")  # what may stand between two labels in a cell
SEVERAL = (
    "Give --task multi_label for several labels on one text, or --task token_classification for one on each word. "
    "Classification would make each combination a class."
)
SCORES = (
    "Give --task regression, since with classes the model would not know that 3.4 is near 3.5. "
    "If they are codes, put a letter before each."
)


def label_of(row: Row) -> str:
    cell, place = row.cells["label"], row.place_of(row.columns["label"])
    if (column := row.find("answer")) and row.others[column] in ("reject", "ignore"):  # as Prodigy writes it
        raise UserError(
            f"{place}: the column {column!r} says that this label was not accepted. Remove such rows, "
            "or give --label_column answer if that is what the model is to learn."
        )
    if isinstance(cell, list):  # as labelling tools such as doccano write it
        if len(cell) > 1:
            raise UserError(f"{place}: the row has {len(cell)} labels. {SEVERAL}")
        cell = cell[0] if cell else None
    return cell_text(cell, place).strip()


def joint_in(label: str, others: Container[str]) -> str | None:
    """If the label is made of others, which are given as `plain` spells them, this gives what joins them."""
    for joint in [] if re.fullmatch(r"-?\d+\.\d+", label) else JOINT.findall(label):
        joint = joint.strip() if joint.strip() not in ("", "and") else joint
        parts = {plain(part) for part in label.split(joint)} - {""}
        if len(parts) > 1 and all(part in others for part in parts):
            return joint
    return None


@dataclass
class Labels:
    """Collects the labels of the training data, and holds the validation data to them."""

    seen: dict[str, int] = field(default_factory=dict)  # how often
    as_typed: bool = False  # whether each spelling is a class, and any label will do
    spellings: dict[str, str] = field(default_factory=dict)  # the first of each label
    places: dict[str, str] = field(default_factory=dict)  # where each was first seen
    held: str = "validation"  # the kind of data that `require` sees

    @classmethod
    def known(cls, labels: list[str], held: str) -> Self:
        """Makes a collector with a model's labels, to check other data against."""
        return cls(dict.fromkeys(labels, 0), spellings={plain(label): label for label in labels}, held=held)

    def learn(self, example: Example) -> None:
        if example.label is None:
            return
        self._respell(example)
        self.seen[example.label] = self.seen.get(example.label, 0) + 1
        if example.label not in self.places:
            self.places[example.label] = example.place
            self.spellings.setdefault(plain(example.label), example.label)
        if len(self.seen) > MAX_LABELS or len(example.label) > MAX_LABEL_CHARACTERS:
            self.refuse_other_tasks()
            raise UserError(
                f"{example.place}: the limit is {MAX_LABELS:,} labels of up to {MAX_LABEL_CHARACTERS} "
                "characters. Is --label_column the right column? To learn to write it, give --task seq2seq."
            )

    def require(self, example: Example) -> None:
        self._respell(example)
        if example.label is not None and example.label not in self.seen:
            self.refuse_other_tasks()
            raise UserError(
                f"{example.place}: the label {example.label!r} is in the {self.held} data but not in the "
                "training data. Correct it, or add training rows for it. If it means that a row is not labelled, "
                "list it in --missing_values."
            )

    @staticmethod
    def declared(names: list[str] | None) -> list[str] | None:
        """Returns the labels that follow from the names which a data set declares for its column."""
        return names

    def check(self) -> None:
        if len(self.seen) < 2:
            raise UserError(f"Every row has the label {next(iter(self.seen))!r}. Is --label_column the right column?")
        self.refuse_other_tasks()

    def refuse_doubtful(self, settings: Settings, conflict: str) -> None:
        """Refuses labels that the user may not have meant. `conflict` names equal texts with different labels."""
        if self.as_typed:
            return
        refuse_marks(marks_among(self.places), settings)
        if settings.label_separator is None:
            self._refuse_joined()
        self._refuse_look_alikes()
        lone = [label for label, rows in self.seen.items() if rows == 1 and NUMBER.fullmatch(label)]
        if len(lone) > max(MAX_SCORES, sum(self.seen.values()) / 2):
            raise UserError(f"{self.places[lone[0]]}: most rows have a number of their own as their label. {SCORES}")

    def refuse_other_tasks(self) -> None:
        if not self.as_typed:
            self._refuse_scores()
            self._refuse_lists()

    def _refuse_scores(self) -> None:
        fractions = self._fractions()
        if fractions and len(self.places) > MAX_SCORES:
            raise UserError(f"{self.places[fractions[0]]}: labels such as {fractions[0]!r} look like scores. {SCORES}")

    def _refuse_lists(self) -> None:
        has_intervals = any(label.startswith("(") or label.endswith(")") for label in self.places)
        for label, place in self.places.items():
            parts = _parts(label)
            may_be_interval = has_intervals and len(parts) == 2 and not re.search("['\"{]", label)
            if len(parts) > 1 and BRACKETED.fullmatch(label) and not may_be_interval:
                raise UserError(f"{place}: the label {label!r} looks like a list. {SEVERAL}")

    def _refuse_joined(self) -> None:
        for label, place in self.places.items():
            if joint := joint_in(label, self.spellings):
                raise UserError(
                    f"{place}: the label {label!r} is made of other labels. If it stands for several, give --task "
                    f"multi_label --label_separator {shlex.quote(joint)}. If it is one, give --label_separator ''."
                )

    def _refuse_look_alikes(self) -> None:
        alike: dict[str, str] = {}
        for label, place in self.places.items():
            key = re.sub(r"""(?<=[^\W\d])[\s_-]+(?=[^\W\d])|^["']|["'.]$""", "", plain(label))  # 01 and 1 may be codes
            if key and (first := alike.setdefault(key, label)) != label:
                raise UserError(
                    f"{place}: the labels {first!r} and {label!r} look alike. "
                    "If they are one class, spell them alike. If they are two, rename one."
                )

    def counts(self) -> dict[str, int]:
        return self.seen

    def in_order(self) -> list[str]:
        are_numbers = all(re.fullmatch(r"[-+]?\d+", label) for label in self.seen)
        return sorted(self.seen, key=lambda label: (int(label) if are_numbers else 0, label))

    def _respell(self, example: Example) -> None:
        if self.as_typed or example.label is None or example.label in self.seen:
            return
        if first := self.spellings.get(plain(example.label)):
            example.remarks.append(f"the label {example.label!r} is read as {first!r}.")
            example.label = first

    def _fractions(self) -> list[str]:
        """Lists the labels that are no whole numbers, if nearly all are numbers."""
        numbers = [
            label
            for label in self.places
            if NUMBER.fullmatch(label) and not set(_parts(label)[1:]) & self.places.keys()
        ]
        fractions = [label for label in numbers if not plain(label).lstrip("-").isdigit()]
        return fractions if len(numbers) >= 0.9 * len(self.places) else []


def plain(label: str) -> str:
    """Normalizes a label, so that those which differ only in how they were typed are equal."""
    visible = "".join(letter for letter in label if unicodedata.category(letter) != "Cf")
    text = " ".join(unicodedata.normalize("NFKC", visible).casefold().split()).replace("\u2019", "'")
    text = re.sub(r"""^\[(["'])([^"']*)\1\]$""", r"\2", text)  # a list of one, in a table's cell
    return re.sub(r"^\+?(-?\d+)(\.0+)?$", r"\1", text)


def _parts(label: str) -> list[str]:
    return [part.strip(" '\"") for part in re.split("[,;|]", label.strip("[]"))]
