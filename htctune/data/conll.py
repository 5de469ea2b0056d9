"""Reads CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from typing import IO

from htctune.data.columns import Layout, MissingColumns, find_columns, fold
from htctune.data.examples import MAX_CHARACTERS
from htctune.data.rows import USUAL_TABLE, Row, Table, as_text, read_lines, wrong_encoding
from htctune.errors import UserError

COMMENT = re.compile(r"-DOCSTART-|# .*=")  # a word can be "#" too
WORD_HEADINGS, TAG_HEADINGS = "word words token tokens form".split(), "tag tags label labels ner nertag nertags".split()

Sentence = list[tuple[int, list[str]]]  # the number and the cells of each line


def wants_words(layouts: list[Layout]) -> bool:
    return "words" in layouts[0]


def read_conll(
    file: IO[bytes], name: str, layouts: list[Layout], encoding: str, table: Table = USUAL_TABLE
) -> Iterator[Row]:
    """Each sentence is a row, and each of its cells is a list."""
    if not wants_words(layouts):
        raise MissingColumns(f"{name}: a CoNLL file holds words and their tags.", ["tokens", "tags"])
    header = table.columns
    may_begin_with_ids = not header
    remarks: list[str] = []
    for sentence in _sentences(as_text(file, encoding), name, encoding, table.separator, remarks):
        if not header and (header := _written_header(sentence[0][1], layouts[0])):
            may_begin_with_ids = False
            if not (sentence := sentence[1:]):
                continue
        place = f"{name}, line {sentence[0][0]}"
        header = header or _usual_header(len(sentence[0][1]), layouts[0], place)
        _require_width(sentence, len(header), name)
        cells = zip(*(cells for _, cells in sentence), strict=True)
        row = Row.of(place, dict(zip(header, map(list, cells), strict=True)), find_columns(header, layouts, name))
        if may_begin_with_ids and len(header) > 2 and len(sentence) > 3:
            _refuse_ids([cells[0] for _, cells in sentence], place)
            may_begin_with_ids = False  # a later sentence may well be a row of numbers
        row.remarks.extend(remarks)
        remarks.clear()
        yield row


def _sentences(
    text: IO[str], name: str, encoding: str, separator: str | None, remarks: list[str]
) -> Iterator[Sentence]:
    sentence: Sentence = []
    characters = 0
    for number, line in enumerate(read_lines(text, name), 1):
        if "\0" in line:
            raise wrong_encoding(f"{name}, line {number}", encoding)
        if not sentence and COMMENT.match(line):
            remarks.append("a comment or a -DOCSTART- line above this sentence is skipped.")
        elif line.strip(f" \t\n{separator or ''}"):
            sentence.append((number, _cells(line, separator)))
            characters += len(line)
        elif sentence:
            yield sentence
            sentence, characters = [], 0
        if characters > MAX_CHARACTERS:
            raise UserError(
                f"{name}, line {sentence[0][0]}: the sentence is over the limit of {MAX_CHARACTERS:,} characters. "
                "Put an empty line after each sentence."
            )
    if sentence:
        yield sentence


def _cells(line: str, separator: str | None) -> list[str]:
    line = line.rstrip(" \t\n")
    if separator or "\t" in line:
        return [cell.strip(" ") for cell in line.split(separator or "\t")]
    return [cell for cell in line.split(" ") if cell]


def _written_header(cells: list[str], layout: Layout) -> list[str] | None:
    """If the first line names one column of words and one of tags."""
    roles = dict.fromkeys(WORD_HEADINGS, layout["words"]) | dict.fromkeys(TAG_HEADINGS, layout["label"])
    header = cells if set(cells) >= set(layout.values()) else [roles.get(fold(cell), cell) for cell in cells]
    return header if all(header.count(name) == 1 for name in layout.values()) else None


def _usual_header(width: int, layout: Layout, place: str) -> list[str]:
    """The word comes first, and its tag last."""
    if width < 2:
        raise UserError(
            f"{place}: expected a word and its tag, with a tab or a space between them, or give --separator."
        )
    return [layout["words"], *(f"column {number}" for number in range(2, width)), layout["label"]]


def _require_width(sentence: Sentence, width: int, name: str) -> None:
    for number, cells in sentence:
        if len(cells) != width:
            raise UserError(
                f"{name}, line {number}: found {len(cells)} cell(s), and expected {width}. Give each word a line with "
                "its tag, and part them by a tab if a word holds a space."
            )


def _refuse_ids(words: list[str], place: str) -> None:
    if len(set(words)) == 1 or all(re.search(r"\d", word) for word in words):
        raise UserError(
            f"{place}: the first column ({', '.join(words[:3])}, ...) holds numbers or ids, and not the words. "
            "Name all columns in order, such as --columns number,tokens,tags."
        )
