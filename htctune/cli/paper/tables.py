"""Prints a result in each of the formats of `report`."""

import math
import sys
from dataclasses import dataclass
from typing import Any

from rich.table import Table
from rich.text import Text

from htctune.cli.report.markup import as_latex, as_markdown
from htctune.cli.report.ranking import as_csv
from htctune.cli.submit.sending import console
from htctune.log import printable
from htctune.storage.record import is_number, to_json


@dataclass
class Result:
    lines: list[dict[str, Any]]  # each has an interval from `low` to `high`
    legend: str
    sentence: str = ""

    def show(self, format: str) -> None:
        names = [name for name in self.lines[0] if any(line[name] is not None for line in self.lines)]
        texts = [names, *([_cell(line, name) for name in names] for line in self.lines)]
        if format == "table":
            table = Table(*names, box=None, pad_edge=False)
            for row in texts[1:]:
                table.add_row(*(Text(printable(cell)) for cell in row))
            console.print(table, Text(printable(f"\n{self.legend}")))
        elif format in ("markdown", "latex"):
            print((as_markdown if format == "markdown" else as_latex)(texts, self.legend), end="")
        else:
            print(as_csv(self.lines) if format == "csv" else to_json(self.lines, indent=2) + "\n", end="")
        if self.sentence:
            print(printable(f"\n{self.sentence}"), file=sys.stdout if format == "table" else sys.stderr)


def digits_for(width: float) -> int:
    """Gives the decimals that show an interval's width to two digits, and at least three for a width below 1."""
    return max(1 - math.floor(math.log10(width)), 3 * (width < 1), 0) if width > 0 else 3


def _cell(line: dict[str, Any], name: str) -> str:
    if not isinstance(value := line[name], float):
        return "" if value is None else str(value)
    width = line["high"] - line["low"] if is_number(line["low"]) else 0
    return f"{value:.{digits_for(width)}f}" if is_number(value) else ""
