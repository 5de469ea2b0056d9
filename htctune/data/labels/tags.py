"""Finds the entities in a sentence's tags, whether they follow BIO or one of its relatives."""

import re

from htctune.data.labels.collecting import NUMBER
from htctune.errors import UserError

OUTSIDE = "O"
# A tag's letter says where its word stands: Beginning, Inside or Middle, End or Last, and Single or Unit.
OPENING, CLOSING = ("B", "S", "U"), ("E", "L", "S", "U")
OF_WORDS = "If the tags are classes of single words, give --tagging words."
FORMS = [
    re.compile(r"(?P<letter>[BIMELSU])[-_:](?P<kind>.+)", re.IGNORECASE),
    re.compile(r"(?P<kind>.+)-(?P<letter>[BIMELSU])"),
    re.compile(r"(?P<letter>[BIES])(?P<kind>)"),
]


def mark_entities(tags: list[str], outside_share: float = 0.2) -> bool:
    """Tells whether the tags mark entities. Parts of speech do not, although a rare one may be called O."""
    outside = sum(tag.upper() == OUTSIDE for tag in tags)
    has_letters = any(re.fullmatch(r"[BI][-_:].+|.+-[BI]", tag) or NUMBER.fullmatch(tag) for tag in set(tags))
    return has_letters or outside > outside_share * len(tags) or not tags


def entities_in(tags: list[str], place: str) -> tuple[list[range], list[str]]:
    """Returns the words that each entity covers, and its kind."""
    parts = {tag: _parts(tag, place) for tag in tags if tag.upper() != OUTSIDE}
    if 0 < len(bare := [tag for tag, (letter, _) in parts.items() if not letter]) < len(parts):
        raise UserError(f"{place}: the tag {bare[0]!r} has no B- or I-, but others have. Correct it. {OF_WORDS}")

    entities: list[range] = []
    kinds: list[str] = []
    open_kind = None
    for index, tag in enumerate(tags):
        if tag not in parts:
            open_kind = None
            continue
        letter, kind = parts[tag]
        if kind.casefold() == open_kind and letter not in OPENING:
            entities[-1] = range(entities[-1].start, index + 1)
        else:
            entities.append(range(index, index + 1))
            kinds.append(kind)
        open_kind = None if letter in CLOSING else kind.casefold()
    return entities, kinds


def as_bio(words: int, entities: list[range], kinds: list[str]) -> list[str]:
    tags = [OUTSIDE] * words
    for entity, kind in zip(entities, kinds, strict=True):
        for index in entity:
            tags[index] = f"B-{kind}" if index == entity.start else f"I-{kind}"
    return tags


def _parts(tag: str, place: str) -> tuple[str, str]:
    """Splits a tag into its letter, which may be missing, and the kind of entity."""
    if NUMBER.fullmatch(tag):
        raise UserError(
            f"{place}: the tag {tag!r} is a number, which does not say where an entity begins. Write the tags' names, "
            "such as O and B-person. A data set given with --dataset_name brings its names along."
        )
    if not any(map(str.isalpha, tag)) or re.fullmatch(r"[BIMELSU][-_:]|O[-_:].*", tag):
        raise UserError(f"{place}: {tag!r} is no tag. Write O, B-kind or I-kind. {OF_WORDS}")
    for form in FORMS:
        if found := form.fullmatch(tag):
            return found["letter"].upper(), found["kind"].strip() or "entity"
    return "", tag
