"""Finds the columns that a task reads in a header."""

from collections.abc import Sequence

from htctune.errors import UserError

Layout = dict[str, str]  # a role, such as "label", and the name of its column


class MissingColumns(UserError):
    """Only the task knows what to advise, so `prepare` adds that."""


def match_header(header: Sequence[str], layouts: list[Layout], place: str) -> dict[str, int] | None:
    """Each role's position in the header, whatever its case and spacing."""
    folded = [_fold(name) for name in header]
    for layout in layouts:
        if all(_fold(name) in folded for name in layout.values()):
            return {role: _position(name, header, place) for role, name in layout.items()}
    return None


def find_columns(names: list[str], layouts: list[Layout], place: str) -> Layout:
    positions = match_header(names, layouts, place)
    if positions is None:
        raise missing_columns(place, names, layouts)
    return {role: names[position] for role, position in positions.items()}


def missing_columns(place: str, header: Sequence[str], layouts: list[Layout]) -> UserError:
    wanted = "; or ".join(" and ".join(map(repr, layout.values())) for layout in layouts)
    found = ", ".join(repr(name[:40]) for name in header[:20]) or "none"
    return MissingColumns(f"{place}: expected the columns {wanted}, but found {found}.")


def _position(name: str, header: Sequence[str], place: str) -> int:
    alike = [index for index, cell in enumerate(header) if _fold(cell) == _fold(name)]
    positions = [index for index in alike if header[index] == name] or alike
    if len(positions) > 1:
        raise UserError(f"{place}: more than one column is named {name!r}. Rename all but one.")
    return positions[0]


def _fold(name: str) -> str:
    return "".join(name.replace("_", " ").casefold().split())
