"""Reads a row for token classification: words with their tags, a text with its spans, or either without."""

import re
from collections.abc import Iterable
from typing import Any

from htctune.data.examples import Example
from htctune.data.formats.list_cells import list_in
from htctune.data.labels.spans import entities_of_spans
from htctune.data.labels.tags import entities_in, mark_entities
from htctune.data.rows import Row, cell_text, has_content
from htctune.data.words import CHARACTER, find_words, joined
from htctune.errors import UserError
from htctune.settings import Settings

LIST_OF_WORDS = re.compile(r"""\s*(\[|c?\()\s*["'].*["'],?\s*[])]\s*""", re.DOTALL)
VERDICTS = ("accept", "reject", "ignore")  # of Prodigy, in its column `answer`


def inferred_settings(rows: Iterable[Row]) -> dict[str, Any]:
    """Finds what the tags mark, and whether each word is one character, as the residues of a protein are."""
    words: list[str] = []
    tags: list[str] = []
    for row in filter(_has_words, rows):
        words += _texts(row, "words")
        tags += _texts(row, "label")
    pattern = {"word_pattern": CHARACTER} if words and all(len(word) <= 1 for word in words) else {}
    return {"tagging": "entities" if mark_entities(tags) else "words"} | pattern


def untagged_example(row: Row, settings: Settings) -> Example | None:
    if _has_words(row):
        text, offsets = joined(_texts(row, "words"))
    else:
        text = row.text("words")
        text = cell if isinstance(cell := row.cells["words"], str) else text  # offsets count each \r too
        offsets = find_words(text, settings.word_pattern)
    words = [text[start:end] for start, end in offsets]
    return Example(row.place, text, words=words, offsets=offsets) if any(words) else None


def tagged_example(row: Row, settings: Settings) -> Example | None:
    """Gives None for a row without words, or one that is not labelled."""
    cell, verdict = row.cells["label"], row.record.get("answer")
    example = untagged_example(row, settings)
    if not example or not (has_content(cell) or cell == []) or verdict in VERDICTS[1:]:
        return None
    if not _has_words(row):
        spans = [] if cell == VERDICTS[0] else _items(row, "label")
        if not all(isinstance(span, list | dict) for span in spans):
            raise _no_list(row, "words")
        example.entities, example.labels = entities_of_spans(spans, example)
        return example
    tags = _texts(row, "label")
    if not tags or (settings.tagging == "words" and "_" in tags):  # as CoNLL-U marks what is not annotated
        return None
    if len(example.words) != len(tags):
        raise UserError(
            f"{row.place}: there are {len(example.words)} word(s) and {len(tags)} tag(s). Give each word one tag. "
            "For labels on the whole text, give --task multi_label."
        )
    if settings.tagging != "words":
        example.entities, example.labels = entities_in(tags, row.place)
    elif all(tags):
        example.labels = tags
    else:
        raise UserError(f"{row.place}: a word has an empty tag. Give each word one.")
    return example


def _has_words(row: Row) -> bool:
    """Tells a list of words from a plain text."""
    cell = row.cells["words"]
    return isinstance(cell, list) or bool(LIST_OF_WORDS.fullmatch(str(cell)))


def _items(row: Row, role: str) -> list[Any]:
    items = list_in(row.cells[role], row.place_of(row.columns[role])) if has_content(row.cells[role]) else []
    if items is None:
        raise _no_list(row, role)
    return items


def _texts(row: Row, role: str) -> list[str]:
    items, place = _items(row, role), row.place_of(row.columns[role])
    if any(isinstance(item, list | dict) for item in items):
        raise UserError(
            f"{place}: expected a word or a tag for each word. Spans go with a plain text, and count its characters."
        )
    return [cell_text(item, place).strip() for item in items]


def _no_list(row: Row, role: str) -> UserError:
    return UserError(
        f'{row.place_of(row.columns[role])}: expected a list for the whole sentence, such as ["Ada", "wrote"], or a '
        "text with a list of spans. For a word on each line, save a .conll file. For one label on the whole text, "
        "give --task classification."
    )
