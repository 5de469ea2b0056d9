"""Reads train.sub together with the files that it includes."""

import re
from pathlib import Path

from htctune.cli.places import kit_file
from htctune.errors import UserError

INCLUDE = re.compile(r"^[ \t]*include(?: +ifexist)? *: *(\S+)[ \t]*$", re.MULTILINE)


def whole_text(pool: str, path: Path | None = None) -> str:
    """Returns the file's text, with each `include` replaced by the file that it names, if that exists."""
    path = path or kit_file("train.sub")
    if not path.is_file():
        raise UserError(f"There is no {path} here. Change to your kit's folder, or make one: htctune init")

    def included(line: re.Match[str]) -> str:
        file = Path(line[1].replace("$(pool)", pool))
        return whole_text(pool, file) if file.is_file() else line[0]

    return INCLUDE.sub(included, path.read_text(encoding="utf-8"))
