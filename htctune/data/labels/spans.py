"""Reads entities that are given as ranges of characters, as doccano, Prodigy and Label Studio export them."""

import bisect
from typing import Any

from htctune.data.examples import Example
from htctune.errors import UserError

WIDENED = "a span begins or ends inside a word, and is widened to the whole word."


def entities_of_spans(spans: list[Any], example: Example) -> tuple[list[range], list[str]]:
    """Returns the example's words that each span covers, and its kind."""
    text, words, place = example.text, example.offsets, example.place
    entities: list[range] = []
    kinds = []
    starts, ends = [start for start, _ in words], [end for _, end in words]
    for start, end, kind in sorted({_parsed(span, place) for span in spans}):
        covered = range(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end))
        if not (0 <= start < end <= len(text) and covered):
            raise UserError(
                f"{place}: the span from {start} to {end} covers no word, or lies outside the text of {len(text)} "
                "characters. Was the text changed after it was labelled?"
            )
        if entities and covered.start < entities[-1].stop:
            raise UserError(
                f"{place}: the span {text[start:end][:60]!r} overlaps another, but a word can have only one tag. "
                "Keep one of them, or train a model for each kind."
            )
        if starts[covered[0]] < start or ends[covered[-1]] > end:
            example.remarks.append(WIDENED)
        entities.append(covered)
        kinds.append(kind)
    return entities, kinds


def _parsed(span: Any, place: str) -> tuple[int, int, str]:
    match span:
        case (
            [start, end, kind]
            | {"start": start, "end": end, "label": kind}
            | {"start": start, "end": end, "labels": [kind]}
            | {"start_offset": start, "end_offset": end, "label": kind}
        ) if str(start).isdigit() and str(end).isdigit() and isinstance(kind, str) and kind.strip():
            return int(start), int(end), kind.strip()
    raise UserError(f'{place}: expected a span such as [0, 4, "person"], but found {str(span)[:80]}.')
