"""Collects and checks the labels of a task that has classes."""

import re
from dataclasses import dataclass, field

from htctune.data.examples import Example
from htctune.errors import UserError
from htctune.log import log

MAX_LABELS = 10_000
MAX_LABEL_CHARACTERS = 200


@dataclass
class Labels:
    """Collects the labels of the training data, and holds the validation data to them."""

    seen: dict[str, str | None] = field(default_factory=dict)  # with the place of a label that has only one row

    def learn(self, example: Example) -> None:
        if example.label is None:
            return
        self.seen[example.label] = None if example.label in self.seen else example.place
        if len(self.seen) > MAX_LABELS or len(example.label) > MAX_LABEL_CHARACTERS:
            raise UserError(
                f"{example.place}: the limit is {MAX_LABELS:,} labels of up to {MAX_LABEL_CHARACTERS} "
                "characters. Is --label_column the right column?"
            )

    def require(self, example: Example) -> None:
        if example.label is not None and example.label not in self.seen:
            raise UserError(
                f"{example.place}: the label {example.label!r} is in the validation data but not in the "
                "training data. Correct it, or add training rows for it."
            )

    def check(self) -> None:
        if len(self.seen) < 2:
            raise UserError(f"Every row has the label {next(iter(self.seen))!r}. Is --label_column the right column?")
        spellings: dict[str, str] = {}
        for label in self.seen:
            if (first := spellings.setdefault(label.casefold(), label)) != label:
                log.warning(f"The labels {first!r} and {label!r} differ only in case, and count as two classes.")
        if lone := [(label, place) for label, place in self.seen.items() if place]:
            log.warning(f"{len(lone)} label(s) have a single row, such as {lone[0][0]!r} ({lone[0][1]}). Is that data?")

    def in_order(self) -> list[str]:
        are_numbers = all(re.fullmatch(r"[-+]?\d+", label) for label in self.seen)
        return sorted(self.seen, key=lambda label: (int(label) if are_numbers else 0, label))
