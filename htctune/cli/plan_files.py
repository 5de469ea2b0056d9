"""The JSON files in which the command keeps a plan, such as a study's, from one call to the next."""

import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from htctune.errors import UserError
from htctune.storage.replacing import write_whole

T = TypeVar("T")
FORMAT = 2  # format 1 lacks only fields that have a default


def write_plan(plan: Any, path: Path) -> None:
    write_whole(path, json.dumps(asdict(plan) | {"format": FORMAT}, indent=2) + "\n")


def read_plan(make: Callable[..., T], path: Path, advice: str) -> T | None:
    if not path.is_file():
        return None
    try:
        values = json.loads(path.read_bytes())
        if values["format"] > FORMAT:
            raise UserError(f"{path} is of a newer htctune. Upgrade the command.")
        return make(**values)
    except (ValueError, TypeError, AttributeError, KeyError):
        raise UserError(f"{path} is damaged. {advice}") from None


def read_each(read: Callable[[str], T | None], paths: Iterable[Path], needs_all: bool) -> list[T]:
    """Reads each plan.

    One that cannot be read is reported and skipped, so that it does not hide the other runs. With `needs_all` it is an
    error, since a command that deletes has to know them all.
    """
    plans = []
    for path in sorted(paths):
        try:
            plans.append(read(path.parent.name))
        except UserError as error:
            if needs_all:
                raise
            _say_once(str(error))
    return list(filter(None, plans))


@cache
def _say_once(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)
