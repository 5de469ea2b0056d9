"""Turns the cells of a row into checked texts and conversations, from which a task makes its example."""

import json
from dataclasses import dataclass
from typing import Any

from htctune.data.rows import NOT_DECODED, Row, wrong_encoding
from htctune.errors import UserError

MAX_CHARACTERS = 1_000_000
ROLES = {"system": "system", "tool": "tool", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant")

Message = dict[str, str]


@dataclass
class Example:
    """A row that has been checked, and is ready to be tokenized."""

    place: str
    text: str = ""
    pair: str | None = None
    label: str | None = None
    messages: list[Message] | None = None

    def characters(self) -> int:
        return len(self.text) + len(self.pair or "") + sum(len(m["content"]) for m in self.messages or [])


def text_of(row: Row, role: str, encoding: str) -> str:
    return _as_text(row.cells[role], _place(row, role), encoding)


def messages_of(row: Row, role: str, encoding: str) -> list[Message]:
    return _as_messages(row.cells[role], _place(row, role), encoding)


def within_limit(example: Example) -> Example:
    if example.characters() > MAX_CHARACTERS:
        raise UserError(f"{example.place}: the text is over the limit of {MAX_CHARACTERS:,} characters. Split it.")
    return example


def is_answer(message: Message) -> bool:
    """Assistant turns inside a prompt column are context, not something to learn."""
    return message["role"] == "assistant" and "prompt" not in message and bool(message["content"].strip())


def _place(row: Row, role: str) -> str:
    return f"{row.place}, column {row.columns[role]!r}"


def _as_text(cell: Any, place: str, encoding: str) -> str:
    if isinstance(cell, list | dict):
        raise UserError(f"{place}: expected a single text or label, but found a list or an object.")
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


def _as_messages(cell: Any, place: str, encoding: str) -> list[Message]:
    """Reads OpenAI's `role` and `content` and ShareGPT's `from` and `value`, also as JSON in a table's cell."""
    messages = []
    try:
        for turn in (json.loads(cell) if cell and isinstance(cell, str) else cell) or []:
            speaker, content = (turn["role"], turn["content"]) if "role" in turn else (turn["from"], turn["value"])
            if turn.get("tool_calls"):
                raise UserError(f"{place}: tool calls are not supported. Write them into the message's content.")
            if (role := ROLES.get(speaker.strip().lower())) is None:
                raise UserError(f"{place}: unknown role {speaker!r}. Use system, user or assistant.")
            if isinstance(content, list):
                content = "".join(part["text"] for part in content)
            messages.append({"role": role, "content": _as_text(content, place, encoding)})
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f'{place}: expected a list such as [{{"role": "user", "content": "..."}}].') from None
    return messages
