"""Writes a table of texts for a terminal, as Markdown or as LaTeX. Whatever users typed stays text.

A line break in a cell marks where a narrow column may break it.
"""

import math
import re

from rich.console import Console
from rich.table import Table
from rich.text import Text

from htctune.log import printable

LATEX_NAMES = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}
LATEX_ESCAPES = str.maketrans(
    {sign: f"\\{name}{{}}" for sign, name in LATEX_NAMES.items()}
    | {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"[": "{[}"}  # which would be an option of the line break before it
)
EMS_OF_A_CHARACTER = 0.46


def print_table(table: list[list[str]], legend: str, console: Console) -> None:
    """Takes the first form that fits: a line for each row, cells of several lines, or a line for each cell."""
    flat = [list(map(one_line, row)) for row in table]
    listed = []
    for row, (_, *cells) in zip(table[1:], flat[1:], strict=True):
        listed += [[row[0], ""], *([f"  {name}", cell] for name, cell in zip(flat[0][1:], cells, strict=True) if cell)]
    rows = next((form for form in (flat, table) if sum(width + 2 for width in _widths(form)) <= console.width), listed)
    shown = Table(box=None, pad_edge=False, show_header=False)
    for index in range(len(rows[0])):
        shown.add_column(overflow="fold", no_wrap=index > 0)
    for row in rows:
        shown.add_row(*(Text(printable(cell)) for cell in row), style="bold" * (row in (flat[0], table[0])))
    console.print(shown, Text(printable(f"\n{legend}")))


def as_markdown(table: list[list[str]], legend: str) -> str:
    header, *rows = (list(map(_for_markdown, row)) for row in table)
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join([*lines, "", _for_markdown(legend), ""])


def as_latex(table: list[list[str]], legend: str) -> str:
    header, *rows = (" & ".join(map(_for_latex, row)) + r" \\" for row in table)
    columns = [
        f"p{{{width * EMS_OF_A_CHARACTER + 0.5:.1f}em}}" if any("\n" in cell for cell in column) else "l"
        for column, width in zip(zip(*table, strict=True), _widths(table), strict=True)
    ]
    opening = rf"\begin{{tabular}}{{@{{}}{''.join(columns)}@{{}}}}"
    note = rf"\multicolumn{{{len(columns)}}}{{@{{}}p{{0.9\linewidth}}}}{{\footnotesize {_for_latex(one_line(legend))}}}"
    return "\n".join([opening, r"\hline", header, r"\hline", *rows, r"\hline", note, r"\end{tabular}", ""])


def decimals_for(width: float) -> int:
    """Gives the decimals that show an interval's width to two digits. More would only be noise."""
    return max(1 - math.floor(math.log10(width)), 0) if width > 0 else 3


def one_line(text: str) -> str:
    return " ".join(text.split())


def _for_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", one_line(text))


def _for_latex(text: str) -> str:
    return r"\newline ".join(one_line(line).translate(LATEX_ESCAPES) for line in text.split("\n"))


def _widths(table: list[list[str]]) -> list[int]:
    return [max(len(line) for cell in column for line in cell.split("\n")) for column in zip(*table, strict=True)]
