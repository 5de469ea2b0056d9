"""Turns a row, in any of its layouts, into a checked example."""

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
    place: str
    text: str = ""
    pair: str | None = None
    label: str | None = None
    messages: list[Message] | None = None

    def characters(self) -> int:
        return len(self.text) + len(self.pair or "") + sum(len(m["content"]) for m in self.messages or [])


def make_example(row: Row, encoding: str) -> Example | None:
    """None if the text, the label or the answer is empty."""

    def place(role: str) -> str:
        return f"{row.place}, column {row.columns[role]!r}"

    def text(role: str) -> str:
        return _as_text(row.cells[role], place(role), encoding)

    def turns(role: str, speaker: str) -> list[Message]:
        if isinstance(row.cells[role], list):
            return _as_messages(row.cells[role], place(role), encoding)
        return [{"role": speaker, "content": text(role)}]

    example = Example(row.place)
    if "messages" in row.cells:
        example.messages = _as_messages(row.cells["messages"], place("messages"), encoding)
    elif "prompt" in row.cells:
        prompt = turns("prompt", "user")
        if prompt and "context" in row.cells and text("context").strip():
            prompt[-1]["content"] += "\n\n" + text("context")
        example.messages = [m | {"prompt": "yes"} for m in prompt] + turns("completion", "assistant")
    else:
        example.text = text("text")
        example.pair = text("pair") if "pair" in row.cells else None
        example.label = text("label").strip() if "label" in row.cells else None

    if example.characters() > MAX_CHARACTERS:
        raise UserError(f"{row.place}: the text is over the limit of {MAX_CHARACTERS:,} characters. Split it.")
    if example.messages is not None:
        return example if any(map(is_answer, example.messages)) else None
    return example if example.text.strip() and example.label != "" else None


def is_answer(message: Message) -> bool:
    """Assistant turns inside a prompt column are context, not something to learn."""
    return message["role"] == "assistant" and "prompt" not in message and bool(message["content"].strip())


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
