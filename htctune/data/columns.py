"""Which columns a task reads, and how they are found in a header."""

from collections.abc import Sequence

from htctune.errors import UserError
from htctune.settings import Settings

Layout = dict[str, str]  # a role, such as "label", and the name of its column


def layouts_for(settings: Settings) -> list[Layout]:
    """The sets of columns that would do, best first."""
    if settings.task == "classification":
        pair = {"pair": settings.text_pair_column} if settings.text_pair_column else {}
        return [{"text": settings.text_column, "label": settings.label_column} | pair]
    text = {"text": settings.text_column}
    exchange = {"prompt": settings.prompt_column or "prompt", "completion": settings.completion_column or "completion"}
    if settings.prompt_column or settings.completion_column:
        return [exchange]
    if settings.text_column != "text":
        return [text]
    alpaca = {"prompt": "instruction", "completion": "output"}
    chats = [{"messages": "messages"}, {"messages": "conversations"}]
    return [*chats, alpaca | {"context": "input"}, alpaca, exchange, text]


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
    if "label" in layouts[0]:
        fix = "Name yours with --text_column and --label_column, or use --task causal for a language model."
    else:
        fix = "Name yours with --prompt_column and --completion_column, or with --text_column."
    return UserError(f"{place}: expected the columns {wanted}, but found {found}. {fix}")


def _position(name: str, header: Sequence[str], place: str) -> int:
    alike = [index for index, cell in enumerate(header) if _fold(cell) == _fold(name)]
    positions = [index for index in alike if header[index] == name] or alike
    if len(positions) > 1:
        raise UserError(f"{place}: more than one column is named {name!r}. Rename all but one.")
    return positions[0]


def _fold(name: str) -> str:
    return "".join(name.replace("_", " ").casefold().split())
