"""Reads a list that has been written into a table's cell."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from htctune.errors import UserError

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
IN_SQUARE_BRACKETS = r"\[(.*)\]"
# No other bracket may stand inside these, or "(a) work;pay (low)" would be a list.
IN_ROUND_BRACKETS = rf"""(?:c|set)?\(((?:{QUOTED}|[^()'"])*)\)"""  # a tuple, or R's c()
IN_BRACES = rf"""\{{((?:{QUOTED}|[^{{}}'"])*)\}}"""  # a set, or an array of Postgres
BRACKETED = re.compile(f"{IN_SQUARE_BRACKETS}|{IN_ROUND_BRACKETS}|{IN_BRACES}", re.DOTALL)


def list_in(cell: Any, place: str) -> list[Any] | None:
    """Parses a list as JSON, Python, NumPy, R or Postgres write it. Returns None if the cell is no list."""
    if isinstance(cell, list):
        return cell
    if not isinstance(cell, str) or not (found := BRACKETED.fullmatch(cell.strip())):
        return None
    inside = "".join(found.groups(""))
    with suppress(ValueError, RecursionError):
        return json.loads(f"[{inside}]", parse_int=str, parse_float=str)
    if re.fullmatch(r"[\d\s.]*", inside):  # NumPy writes no commas
        return inside.split()
    if not re.search(r"""['"\[]""", inside):
        return [item.strip() for item in re.split("[,;]", inside)]
    if not re.sub(QUOTED, "", inside).strip(", \n"):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in re.findall(QUOTED, inside)]
    raise UserError(f'{place}: cannot read the list {cell[:60]!r}. Write it as JSON does: ["a", "b"].')
