"""Finds the columns that a task reads in a header."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from htctune.errors import UserError

Layout = dict[str, str]  # a role, such as "label", and the name of its column
ANY_COLUMNS: list[Layout] = [{}]  # for a reader that takes a table as it comes
MARK = "mark for "  # begins the role of a column of 0 and 1
NO_HEADER = "name all of its columns in order, such as --columns text,label."

# Columns that change what a conversation means, whichever layout it has. conversations.py reads or refuses them.
SIDE_COLUMNS = {
    "system prompt": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "instruction": ("instruction",),
    "input": ("input",),
    "passage": ("context", "passage", "documents"),
    "tools": ("tools", "functions"),
    "options": ("chat_template_kwargs",),
    "preference": (
        "chosen",
        "rejected",
        "chosen_response",
        "rejected_response",
        "response_chosen",
        "response_rejected",
    ),
    "verdict": ("kto_tag", "label"),
    "media": ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios"),
}


class MissingColumns(UserError):
    """Only the task knows what to advise, so `advice_on_columns` adds that."""

    def __init__(self, message: str, found: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.found = found
        self.has_header: bool | None = True  # None if the line that was found may be a row


@contextmanager
def advice_on_columns(advice_for: Callable[[Sequence[str]], str]) -> Iterator[None]:
    try:
        yield
    except MissingColumns as error:
        advice = advice_for(error.found)
        if error.has_header is False:
            advice = f"That line looks like a row. If the file has no header, {NO_HEADER}"
        elif error.has_header is None:
            advice += f" If that line is a row and no header, leave those flags out and {NO_HEADER}"
        raise UserError(f"{error} {advice}") from None


def named(columns: list[str]) -> list[Layout]:
    """Asks for these columns, which have no role in any task."""
    return [{f"column {name}": name for name in columns}]


def is_label_role(role: str) -> bool:
    """Tells the roles that a row to predict can do without."""
    return role in ("label", "completion") or role.startswith(MARK)


def match_header(header: Sequence[str], layouts: list[Layout], place: str) -> dict[str, int] | None:
    """Finds each role's position in the header, whatever its case and spacing."""
    folded = [fold(name) for name in header]
    for layout in layouts:
        if all(fold(name) in folded for name in layout.values()):
            return {role: _position(name, header, place) for role, name in layout.items()}
    return None


def find_columns(names: list[str], layouts: list[Layout], place: str) -> Layout:
    positions = match_header(names, layouts, place)
    if positions is None:
        raise missing_columns(place, names, layouts)
    return {role: names[position] for role, position in positions.items()}


def chosen_columns(wanted: list[str], columns: list[str]) -> list[str]:
    """Returns those that --keep_columns names, as the input spells them."""
    known = {fold(name): name for name in columns}
    if missing := [name for name in wanted if fold(name) not in known]:
        found = ", ".join(repr(name[:40]) for name in columns[:20])
        raise UserError(f"--keep_columns names {missing[0]!r}, but the input's columns are {found}.")
    return list(dict.fromkeys(name if name in columns else known[fold(name)] for name in wanted))


def is_side_column(name: str, *kinds: str) -> bool:
    """Tells whether the name is that of a side column of one of these kinds, or of any kind if none is given."""
    return any(fold(name) == fold(known) for kind in kinds or SIDE_COLUMNS for known in SIDE_COLUMNS[kind])


def missing_columns(place: str, header: Sequence[str], layouts: list[Layout]) -> MissingColumns:
    wanted = "; or ".join(" and ".join(map(repr, layout.values())) for layout in layouts)
    found = ", ".join(repr(name[:40]) for name in header[:20]) or "none"
    return MissingColumns(f"{place}: expected the columns {wanted}, but found {found}.", header)


def _position(name: str, header: Sequence[str], place: str) -> int:
    alike = [index for index, cell in enumerate(header) if fold(cell) == fold(name)]
    positions = [index for index in alike if header[index] == name] or alike
    if len(positions) > 1:
        raise UserError(f"{place}: more than one column is named {name!r}. Rename all but one.")
    return positions[0]


@lru_cache(4096)
def fold(name: str) -> str:
    return "".join(name.replace("_", " ").casefold().split())
