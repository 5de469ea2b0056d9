"""Keeps account of what the data held that was not used as it stood, for `check`, the log and run.json."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

MAX_LISTED = 100  # of each kind, so that odd data cannot fill the memory or the log


@dataclass
class Counts:
    rows: int = 0  # kept
    tokens: int = 0
    longest: int = 0
    truncated: int = 0
    dropped_empty: int = 0
    dropped_no_target: int = 0  # truncation left nothing to train on
    first_dropped: str | None = None

    def describe(self, max_length: int) -> str:
        parts = [f"{self.rows:,} rows, {self.tokens:,} tokens", f"{self.truncated:,} truncated to {max_length}"]
        if self.dropped_empty:
            parts.append(f"{self.dropped_empty:,} dropped for an empty text, label or answer")
        if self.dropped_no_target:
            parts.append(f"{self.dropped_no_target:,} dropped with no answer left after truncation")
        return "; ".join(parts) + (f" (first dropped: {self.first_dropped})" if self.first_dropped else "")


class Remarks:
    def __init__(self) -> None:
        self.columns: dict[str, bool] = {}  # whether each was used in any row
        self.rows: Counter[str] = Counter()  # for each remark
        self.first_places: dict[str, str] = {}

    def see_columns(self, used: Iterable[str], unused: Iterable[str]) -> None:
        self.columns |= dict.fromkeys(used, True)
        for name in unused:
            self.columns.setdefault(name[:100] if len(self.columns) < MAX_LISTED else "...", False)

    def add(self, place: str, remarks: list[str]) -> None:
        for remark in dict.fromkeys(remarks):
            if remark not in self.rows and len(self.rows) >= MAX_LISTED:
                remark = "there are further remarks, like those above."
            self.rows[remark] += 1
            self.first_places.setdefault(remark, place)

    def summary(self) -> dict[str, Any]:
        def sentence(remark: str, rows: int) -> str:
            return f"{self.first_places[remark]}{f' and {rows - 1:,} more row(s)' * (rows > 1)}: {remark}"

        return {
            "columns": [name for name, is_used in self.columns.items() if is_used],
            "unused": [name for name, is_used in self.columns.items() if not is_used],
            "remarks": [sentence(remark, rows) for remark, rows in self.rows.items()],
        }


def describe_columns(summary: dict[str, Any]) -> str:
    used, unused = (", ".join(map(repr, summary[kind])) for kind in ("columns", "unused"))
    return f"Columns used: {used}." + (f" Not used: {unused}." if unused else "")
