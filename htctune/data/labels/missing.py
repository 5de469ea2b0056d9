"""Finds the labels that may stand for a missing value, and refuses them until --missing_values says what they are."""

import re
import shlex
from collections.abc import Collection

from htctune.errors import UserError
from htctune.settings import Settings

# As R, pandas, SQL, Stata, Excel and people write an empty cell. "None" is more often an answer.
MARK = re.compile(r"n[./]?a\.?|<na>|nan|null|\\n|[-?]|\.[a-z]?|character\(0\)|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
CODE = re.compile(r"-1|-?(9+[6-9]?|7+|8+|66+)(\.9+)?")  # as surveys and instruments write one
MAX_NUMBERS = 10_000


class Numbers(dict[float, str]):
    """The numbers among some labels, each with its first place. Of very many, it keeps the codes and both ends."""

    def see(self, number: float, place: str) -> None:
        self.setdefault(number, place)
        if len(self) > MAX_NUMBERS:
            for inner in self._ordinary()[100:-100]:
                del self[inner]

    def stray_codes(self) -> dict[str, str]:
        """Finds the codes that a gap parts from the other numbers, as 9 on a scale up to 5, but not on one up to 8."""
        if not (ordinary := self._ordinary()):
            return {}
        low, high = ordinary[0], ordinary[-1]
        gap = max(1, (high - low) / min(3, len(ordinary) - 1 or 1))
        is_count = low >= 0 and high > 1  # only then is -1 a code
        for number in sorted(self, key=lambda number: abs(number - ordinary[0])):
            if (number == -1 or low - gap <= number <= high + gap) and not (is_count and number < 0):
                low, high = min(low, number), max(high, number)
        return {f"{number:.12g}": place for number, place in self.items() if not low <= number <= high}

    def _ordinary(self) -> list[float]:
        return sorted(number for number in self if not CODE.fullmatch(f"{number:.12g}"))


def marks_among(places: dict[str, str]) -> dict[str, str]:
    """Picks the classes that may stand for a missing value. Each comes with its first place."""
    marks = {label: place for label, place in places.items() if MARK.fullmatch(label)}
    if "+" in places:
        marks.pop("-", None)
    numbers = Numbers({float(label): places[label] for label in places if re.fullmatch(r"-?\d+(\.\d+)?", label)})
    others = [label for label in places if label not in marks and not CODE.fullmatch(label.removesuffix(".0"))]
    if others and not any(character.isdigit() for label in others for character in label):
        return marks | {f"{number:.12g}": place for number, place in numbers.items()}
    is_codebook = len(numbers) > 12  # whose last class is often 99, for "other"
    return marks | {code: place for code, place in numbers.stray_codes().items() if not is_codebook or "-" in code}


def refuse_marks(marks: dict[str, str], settings: Settings) -> None:
    given: Collection[str] = settings.missing_values or []
    if marks and "" not in given:  # an empty item says that the list is complete
        label, place = next(iter(marks.items()))
        raise UserError(
            f"{place}: {label!r} is how a missing value is often written. If such rows are not labelled, give "
            f"--missing_values {shlex.quote(','.join([*given, *marks]))}. If it is a real label, give "
            f"--missing_values {shlex.quote(','.join([*given, '']))}."
        )
