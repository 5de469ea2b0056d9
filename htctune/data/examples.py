"""A row that has been checked, and the cells that go into it."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from htctune.data.columns import SIDE_COLUMNS
from htctune.data.rows import NOT_DECODED, Row, wrong_encoding
from htctune.errors import UserError

MAX_CHARACTERS = 1_000_000
SECOND_TEXTS = ("context", "passage", "question", "premise", "hypothesis", "sentence1", "sentence2", "text_pair")

# A turn's role and content, and perhaps its reasoning, tool_calls, tool_call_id and name. With "prompt", it is context.
Message = dict[str, Any]


@dataclass
class Example:
    """A row that has been checked, and is ready to be tokenized."""

    place: str
    text: str = ""
    pair: str | None = None
    label: str | None = None
    messages: list[Message] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template, such as the tools
    remarks: list[str] = field(default_factory=list)  # what was left out or changed, to be told to the user
    labels: list[str] = field(default_factory=list)  # if it can have several
    answer: str = ""  # to the text
    words: list[str] = field(default_factory=list)  # of the text, if they are tagged
    entities: list[range] = field(default_factory=list)  # the words that each of the labels covers
    is_answered: bool = False  # of a row to predict: whether it came with the right answer
    group: str = ""  # its value in --group_column

    def characters(self) -> int:
        turns = sum(len(message["content"]) + len(_beyond_content(message)) for message in self.messages or [])
        return len(self.text) + len(self.pair or "") + len(self.answer) + turns + len(str(self.options or ""))

    def question(self) -> str:
        """What the model is given before it first answers. So the rows of one growing conversation share it."""
        opening = itertools.takewhile(lambda message: not is_answer(message), self.messages or [])
        return "\0".join([self.text, self.pair or "", *(message["content"] for message in opening)])

    def as_text(self) -> str:
        """For people to read: the text, or the last turn."""
        return self.messages[-1]["content"] if self.messages else " | ".join(filter(None, [self.text, self.pair]))

    def turns(self) -> str:
        return "\0".join(message["content"] + _beyond_content(message) for message in self.messages or [])


def text_of(row: Row, role: str, encoding: str) -> str:
    return cell_text(row.cells[role], column_place(row, row.columns[role]), encoding)


def text_to_judge(row: Row, encoding: str) -> Example:
    """The row's text or pair of texts, as yet without a label."""
    if isinstance(row.cells["text"], list):
        raise UserError(
            f"{column_place(row, row.columns['text'])}: expected a single text, but found a list. Make it a text, "
            "or give --task token_classification if each word has a tag."
        )
    text = text_of(row, "text", encoding)
    pair = text_of(row, "pair", encoding) if "pair" in row.cells else None
    if pair is None and (column := row.find(*SECOND_TEXTS)):
        row.remarks.append(f"the model does not see {column!r}. If the label depends on it, give --text_pair_column.")
    if column := row.find(*SIDE_COLUMNS["media"]):
        row.remarks.append(f"the model does not see the image, sound or video in {column!r}, only the text.")
    return within_limit(Example(row.place, text, pair))


def group_in(cell: Any, place: str, encoding: str) -> str:
    is_repeated = isinstance(cell, list) and len(set(map(str, cell))) == 1  # CoNLL has it on each word's line
    return cell_text(cell[0] if is_repeated else cell, place, encoding).strip()


def within_limit(example: Example) -> Example:
    if example.characters() > MAX_CHARACTERS:
        raise UserError(f"{example.place}: the text is over the limit of {MAX_CHARACTERS:,} characters. Split it.")
    return example


def is_answer(message: Message) -> bool:
    """Assistant turns inside a prompt column, or with a weight of 0, are context and not something to learn."""
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and "prompt" not in message and bool(says_something)


def column_place(row: Row, column: str) -> str:
    return f"{row.place}, column {column!r}"


def cell_text(cell: Any, place: str, encoding: str) -> str:
    if isinstance(cell, list | dict):
        raise UserError(f"{place}: expected a single text or label, but found a list or an object. Make it a text.")
    if cell is None or cell != cell:  # NaN is how pandas writes an empty cell
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float) and cell.is_integer():  # spreadsheets store every number as a float
        return str(int(cell))
    text = cell.decode(encoding, "surrogateescape") if isinstance(cell, bytes) else str(cell)
    if NOT_DECODED.search(text):
        raise wrong_encoding(place, encoding)
    return text.replace("\r\n", "\n")


def _beyond_content(message: Message) -> str:
    return message.get("reasoning", "") + str(message.get("tool_calls", ""))
