"""What a researcher first wants to know of the labels: their range, and whether equal texts have different ones."""

from typing import Any

from htctune.data.examples import Example
from htctune.data.labels.missing import Numbers

MAX_TEXTS = 50_000  # with which all later ones are compared


class Overview:
    def __init__(self) -> None:
        self.numbers = Numbers()
        self.firsts: dict[int, tuple[int, str]] = {}  # the label and the place of each text, as hashes where possible
        self.conflicts, self.first_conflict = 0, ""

    def see(self, example: Example, label: Any) -> None:
        if isinstance(label, int | float):
            self.numbers.see(label, example.place)
        text, own = hash(" ".join(example.prompt().casefold().split())), (hash(str(label)), example.place)
        first = self.firsts.setdefault(text, own) if len(self.firsts) < MAX_TEXTS else self.firsts.get(text, own)
        if first[0] != own[0]:
            self.conflicts += 1
            self.first_conflict = self.first_conflict or f"{example.place} repeats {first[1]}"

    def describe_conflicts(self) -> str:
        """Returns an empty text if there are none."""
        text = f"{self.conflicts:,} row(s) have the text of an earlier row, but another label ({self.first_conflict})"
        return text if self.conflicts else ""
