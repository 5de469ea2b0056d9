"""Reads CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import itertools
import re
from collections.abc import Iterator
from typing import IO

from htctune.data.columns import Layout, MissingColumns, find_columns, fold
from htctune.data.examples import MAX_CHARACTERS
from htctune.data.rows import ReadOptions, Row, as_text, read_lines
from htctune.errors import UserError

COMMENT = re.compile(r"-DOCSTART-|# .*=")
TAG = re.compile(r"O|[BIMELSU]-\S+")
CHUNK = re.compile(r"[BIES]-(NP|VP|PP)")  # as CoNLL-2003 has them, beside its entities
CONLLU = "id form lemma upos xpos feats head deprel deps misc".split()
LOOK_AHEAD = 200  # the sentences that show what each column holds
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
    sentences = _sentences(as_text(file, options), name, options.separator)
    top = list(itertools.islice(sentences, LOOK_AHEAD))
    if not top:
        return
    header, remarks = options.columns, list[str]()
    if not header and (header := _written_header(top[0][0][1], layout)):
        top = list(filter(None, [top[0][1:], *top[1:]]))
    header = header or _inferred_header(top, layout, name, options, remarks)
    columns = find_columns(header, layouts, name)
    for sentence in itertools.chain(top, sentences):
        _require_width(sentence, len(header), name)
        # CoNLL-U numbers a contraction as 1-2 and then lists its words, and a word that is only implied as 1.1.
        lines = (cells for _, cells in sentence if header[0] != "id" or not re.fullmatch(r"\d+[-.]\d+", cells[0]))
        lists = dict(zip(header, map(list, zip(*lines, strict=True)), strict=True))
        row = Row.of(f"{name}, line {sentence[0][0]}", lists, columns)
        row.remarks.extend(remarks)
        remarks.clear()
        yield row


def _sentences(text: IO[str], name: str, separator: str | None) -> Iterator[Sentence]:
    sentence: Sentence = []
    characters = 0
    for number, line in enumerate(itertools.chain(read_lines(text, name), [""]), 1):
        if not line.strip(f" \t\n{separator or ''}"):
            yield from filter(None, [_without_comments(sentence)])
            sentence, characters = [], 0
        elif sentence or not COMMENT.match(line):
            sentence.append((number, _cells(line, separator)))
            characters += len(line)
        if characters > MAX_CHARACTERS:
            raise UserError(
                f"{name}, line {sentence[0][0]}: the sentence is over the limit of {MAX_CHARACTERS:,} characters. "
                "Put an empty line after each sentence."
            )


def _without_comments(sentence: Sentence) -> Sentence:
    """Drops the lines that begin with #. A word may too, but then its line has the form of the other words' lines."""
    usual = next((cells for _, cells in sentence if not cells[0].startswith("#")), None)

    def is_word(cells: list[str]) -> bool:
        if usual is None:
            return bool(TAG.fullmatch(cells[-1]))
        return len(cells) == len(usual) and (any(map(TAG.fullmatch, cells)) or not any(map(TAG.fullmatch, usual)))

    return [(number, cells) for number, cells in sentence if not cells[0].startswith("#") or is_word(cells)]


def _cells(line: str, separator: str | None) -> list[str]:
    line = line.rstrip(" \t\n")
    is_spaced = not (separator or "\t" in line)
    cells = list(filter(None, line.split(" "))) if is_spaced else [x.strip(" ") for x in line.split(separator or "\t")]
    is_quoted = all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells)  # by R, or a spreadsheet
    return [cell[1:-1].replace('""', '"') for cell in cells] if is_quoted else cells


def _written_header(cells: list[str], layout: Layout) -> list[str] | None:
    """Returns the first line as a header, if it names one column of words and one of tags."""
    roles = dict.fromkeys(WORD_HEADINGS, layout["words"]) | dict.fromkeys(TAG_HEADINGS, layout["label"])
    header = cells if set(cells) >= set(layout.values()) else [roles.get(fold(cell), cell) for cell in cells]
    return header if all(header.count(name) == 1 for name in layout.values()) else None


def _inferred_header(
    top: list[Sentence], layout: Layout, name: str, options: ReadOptions, remarks: list[str]
) -> list[str]:
    """Names the columns of a file without a header, by what they hold.

    The words are the first column that holds no ids. The tags are the first layer of entities, or else the last column.
    """
    line, first_cells = top[0][0]
    header = [f"column {number}" for number, _ in enumerate(first_cells, 1)]
    if len(header) == 1 and options.whole:  # words that are yet to be tagged
        return [layout["words"]]
    if len(header) == 1:
        raise UserError(
            f"{name}, line {line}: expected a word and its tag, with a tab or a space between them, "
            "or give --separator."
        )
    for sentence in top:
        _require_width(sentence, len(header), name)
    words, tags = 0, len(header) - 1
    if options.knows_exports:
        columns = [[[cells[index] for _, cells in each] for each in top] for index, _ in enumerate(header)]
        words = next((index for index in range(tags) if not _holds_ids(columns[index])), 0)
        layers = [index for index in range(words + 1, len(header)) if _holds_entities(columns[index])]
        if len(header) == len(CONLLU) and words == 1 and not layers:
            header = CONLLU.copy()
            layers = [header.index(layout["label"] if layout["label"] in header else "upos")]
        tags = [*layers, tags][0]
        if layers[1:]:
            remarks.append(f"of several layers of tags, column {tags + 1} is read. For another, give --columns.")
    header[words], header[tags] = layout["words"], layout["label"]
    return header


def _holds_ids(column: list[list[str]]) -> bool:
    """Tells a column that numbers the words, or names their document. It has a list of cells for each sentence."""
    is_constant = all(len(set(cells)) == 1 for cells in column) and any(cells[1:] for cells in column)
    return is_constant or all(re.search(r"\d", cell) for cells in column for cell in cells)


def _holds_entities(column: list[list[str]]) -> bool:
    tags = [cell for cells in column for cell in cells]
    return sum(map(bool, map(TAG.fullmatch, tags))) > 0.9 * len(tags) and not any(map(CHUNK.fullmatch, tags))


def _require_width(sentence: Sentence, width: int, name: str) -> None:
    for number, cells in sentence:
        if len(cells) != width:
            raise UserError(
                f"{name}, line {number}: found {len(cells)} cell(s), and expected {width}. Give each word a line with "
                "its tag, and part them by a tab if a word holds a space."
            )
