"""Reads a list that has been written into a table's cell."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from htctune.errors import UserError

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def list_in(cell: Any, place: str) -> list[Any] | None:
    """As JSON, Python or NumPy write it. None if the cell is no list."""
    if isinstance(cell, list):
        return cell
    if not isinstance(cell, str) or not (found := re.fullmatch(r"\s*\[(.*)\]\s*", cell, re.DOTALL)):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(cell, parse_int=str, parse_float=str)
    inside = found[1]
    if re.fullmatch(r"[\d\s]*", inside):  # NumPy writes no commas
        return inside.split()
    if not re.search(r"""['"\[]""", inside):
        return [item.strip() for item in inside.split(",")]
    if not re.sub(QUOTED, "", inside).strip(", \n"):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in re.findall(QUOTED, inside)]
    raise UserError(f'{place}: cannot read the list {cell[:60]!r}. Write it as JSON does: ["a", "b"].')
