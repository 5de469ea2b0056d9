"""Writes a table of texts as Markdown or LaTeX, in which whatever users typed stays text."""

import re

LATEX_NAMES = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}
LATEX_ESCAPES = str.maketrans(
    {sign: f"\\{name}{{}}" for sign, name in LATEX_NAMES.items()} | {sign: f"\\{sign}" for sign in "&%$#_{}"}
)


def as_markdown(table: list[list[str]], legend: str) -> str:
    header, *rows = (list(map(_for_markdown, row)) for row in table)
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join([*lines, "", _for_markdown(legend), ""])


def as_latex(table: list[list[str]], legend: str) -> str:
    header, *rows = (" & ".join(map(_for_latex, row)) + r" \\" for row in table)
    opening = r"\begin{tabular}{" + "l" * len(table[0]) + "}"
    note = rf"\multicolumn{{{len(table[0])}}}{{p{{0.9\linewidth}}}}{{\footnotesize {_for_latex(legend)}}}"
    return "\n".join([opening, r"\hline", header, r"\hline", *rows, r"\hline", note, r"\end{tabular}", ""])


def _for_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", _one_line(text))


def _for_latex(text: str) -> str:
    return _one_line(text).translate(LATEX_ESCAPES)


def _one_line(text: str) -> str:
    return " ".join(text.split())
