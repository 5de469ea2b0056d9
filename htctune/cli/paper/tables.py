"""Prints a result in each of the formats of `report`."""

import sys
from dataclasses import dataclass
from typing import Any

from htctune.cli.report.markup import as_latex, as_markdown, decimals_for, one_line, print_table
from htctune.cli.report.ranking import as_csv
from htctune.cli.submit.sending import console
from htctune.log import printable
from htctune.storage.record import is_number, to_json


@dataclass
class Result:
    lines: list[dict[str, Any]]  # each has an interval from `low` to `high`
    legend: str
    sentence: str = ""
    has_one_scale: bool = False  # so that all lines get the same decimals

    def show(self, format: str) -> None:
        names = [name for name in self.lines[0] if any(line[name] is not None for line in self.lines)]
        widths = [line["high"] - line["low"] for line in self.lines if is_number(line["low"])]
        shared = decimals_for(min(filter(None, widths), default=0))
        rows = ((line, shared if self.has_one_scale else decimals_of(line)) for line in self.lines)
        texts = [names, *([_cell(line[name], decimals) for name in names] for line, decimals in rows)]
        if format == "table":
            print_table(texts, self.legend, console)
        elif format in ("markdown", "latex"):
            print((as_markdown if format == "markdown" else as_latex)(texts, self.legend), end="")
        else:
            print(as_csv(self.lines) if format == "csv" else to_json(self.lines, indent=2) + "\n", end="")
        if self.sentence:
            print(printable(f"\n{self.sentence}"), file=sys.stdout if format == "table" else sys.stderr)


def decimals_of(line: dict[str, Any]) -> int:
    """Gives enough decimals to show on which side of 0 each end of the interval lies, since that is the verdict."""
    if not is_number(line["low"]):
        return decimals_for(0)
    decimals = decimals_for(line["high"] - line["low"])
    hidden = [abs(end) for end in (line["low"], line["high"]) if end and not round(end, decimals)]
    return min(decimals_for(min(hidden)) - 1, decimals + 3) if hidden else decimals


def _cell(value: Any, decimals: int) -> str:
    if isinstance(value, float):
        return f"{value:.{decimals}f}" if is_number(value) else ""
    return "" if value is None else one_line(str(value))
