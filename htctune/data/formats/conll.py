"""Reads CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import itertools
import re
from collections.abc import Iterator
from typing import IO

from htctune.data.columns import Layout, MissingColumns, find_columns, fold
from htctune.data.examples import MAX_CHARACTERS
from htctune.data.rows import ReadOptions, Row, as_text, read_lines
from htctune.errors import UserError

COMMENT = re.compile(r"-DOCSTART-|# .*=")  # a word can be "#" too
WORD_HEADINGS, TAG_HEADINGS = "word words token tokens form".split(), "tag tags label labels ner nertag nertags".split()

Sentence = list[tuple[int, list[str]]]  # the number and the cells of each line


def wants_words(layouts: list[Layout]) -> bool:
    return "words" in layouts[0]


def looks_tagged(lines: Iterator[str]) -> bool:
    """Tells whether most of the first lines end in a tag."""
    top = [line for line in itertools.islice(lines, 100) if line.strip()]
    return 2 * sum(bool(re.search(r"\s(O|[BIES]-\S+)\s*$", line[-300:])) for line in top) > len(top)


def read_conll(file: IO[bytes], name: str, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    """Yields a row for each sentence. Each of its cells is a list."""
    if not wants_words(layouts):
        raise MissingColumns(f"{name}: a CoNLL file holds words and their tags.", ["tokens", "tags"])
    layout = {"label": "tags"} | layouts[0]
    remarks: list[str] = []
    sentences = _sentences(as_text(file, options), name, options.separator, remarks)
    first = next(sentences, None)
    if first is None:
        return
    line, first_cells = first[0]
    header = options.columns
    if not header and (header := _written_header(first_cells, layout)):
        first = first[1:]
    sentences = filter(None, itertools.chain([first], sentences))
    if not header and len(first_cells) == 1 and options.whole:  # words that are yet to be tagged
        header = [layout["words"]]
    if not header:
        header = _usual_header(len(first_cells), layout, f"{name}, line {line}")
        sentences = _refusing_ids(sentences, name)
    columns = find_columns(header, layouts, name)
    for sentence in sentences:
        _require_width(sentence, len(header), name)
        cells = zip(*(cells for _, cells in sentence), strict=True)
        row = Row.of(f"{name}, line {sentence[0][0]}", dict(zip(header, map(list, cells), strict=True)), columns)
        row.remarks.extend(remarks)
        remarks.clear()
        yield row


def _sentences(text: IO[str], name: str, separator: str | None, remarks: list[str]) -> Iterator[Sentence]:
    sentence: Sentence = []
    characters = 0
    for number, line in enumerate(read_lines(text, name), 1):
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
    """Returns the first line as a header, if it names one column of words and one of tags."""
    roles = dict.fromkeys(WORD_HEADINGS, layout["words"]) | dict.fromkeys(TAG_HEADINGS, layout["label"])
    header = cells if set(cells) >= set(layout.values()) else [roles.get(fold(cell), cell) for cell in cells]
    return header if all(header.count(name) == 1 for name in layout.values()) else None


def _usual_header(width: int, layout: Layout, place: str) -> list[str]:
    """Names the columns of a file without a header: the word comes first, and its tag last."""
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


def _refusing_ids(sentences: Iterator[Sentence], name: str) -> Iterator[Sentence]:
    """Yields the sentences, and refuses a first column of ids.

    With three columns or more, it may number the words or name their document.
    """
    has_seen_words = False  # after which a sentence may well be a row of numbers
    for sentence in sentences:
        line, first_cells = sentence[0]
        words = [cells[0] for _, cells in sentence]
        if len(first_cells) > 2 and len(words) > 3:
            is_count = words in ([str(number) for number, _ in enumerate(words, start)] for start in (0, 1))
            may_be_ids = len(set(words)) == 1 or all(re.search(r"\d", word) for word in words)
            if is_count or (may_be_ids and not has_seen_words):
                raise UserError(
                    f"{name}, line {line}: the first column ({', '.join(words[:3])}, ...) holds "
                    "numbers or ids, and not the words. Name all columns in order, as in --columns number,tokens,tags."
                )
            has_seen_words = True
        yield sentence
