"""An example: what a task has parsed from one row, before it is tokenized."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from htctune.data.rows import Row, cell_text
from htctune.errors import UserError

MAX_CHARACTERS = 1_000_000

# A turn's role and content, and perhaps its reasoning, tool_calls, tool_call_id and name. With "prompt", it is context.
Message = dict[str, Any]


@dataclass
class Example:
    place: str  # the file and line, for messages
    text: str = ""
    pair: str | None = None
    label: Any = None  # of the task's `label_type`
    messages: list[Message] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template, such as the tools
    remarks: list[str] = field(default_factory=list)  # what was left out or changed, to be told to the user
    labels: list[str] = field(default_factory=list)  # if it can have several
    completion: str = ""  # the text to generate
    words: list[str] = field(default_factory=list)  # of the text, if they are tagged
    offsets: list[tuple[int, int]] = field(default_factory=list)  # of each word in the text
    entities: list[range] = field(default_factory=list)  # the words that each of the labels covers
    is_labelled: bool = False  # of a row to predict: whether it came with a true label
    group: str = ""  # its value in --group_column
    id: str = ""  # of a row to score: the user's own name for it, if it has one

    def __post_init__(self) -> None:
        if self.characters() > MAX_CHARACTERS:
            raise UserError(f"{self.place}: the text is over the limit of {MAX_CHARACTERS:,} characters. Split it.")

    def characters(self) -> int:
        turns = sum(len(message["content"]) + len(_beyond_content(message)) for message in self.messages or [])
        return len(self.text) + len(self.pair or "") + len(self.completion) + turns + len(str(self.options or ""))

    def prompt(self) -> str:
        """Joins all that comes before the model's first answer. The rows of one growing conversation share it."""
        opening = itertools.takewhile(lambda message: not is_answer(message), self.messages or [])
        return "\0".join([self.text, self.pair or "", *(message["content"] for message in opening)])

    def as_text(self) -> str:
        """Gives the text, or the last turn, for people to read."""
        return self.messages[-1]["content"] if self.messages else " | ".join(filter(None, [self.text, self.pair]))

    def turns(self) -> str:
        return "\0".join(message["content"] + _beyond_content(message) for message in self.messages or [])


def text_example(row: Row) -> Example:
    """Parses the row's text or pair of texts, and leaves the label to the task."""
    if isinstance(row.cells["text"], list):
        raise UserError(
            f"{row.place_of(row.columns['text'])}: expected a single text, but found a list. Make it a text, "
            "or give --task token_classification if each word has a tag."
        )
    return Example(row.place, row.text("text"), row.text("pair") if "pair" in row.cells else None)


def group_in(cell: Any, place: str) -> str:
    is_repeated = isinstance(cell, list) and len(set(map(str, cell))) == 1  # CoNLL has it on each word's line
    return cell_text(cell[0] if is_repeated else cell, place).strip()


def is_answer(message: Message) -> bool:
    """Tells whether the turn is an answer to learn.

    Assistant turns inside a prompt column, or with a weight of 0, are only context.
    """
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and "prompt" not in message and bool(says_something)


def _beyond_content(message: Message) -> str:
    return message.get("reasoning", "") + str(message.get("tool_calls", ""))
