"""Makes a whole conversation from a row: its turns, and the columns that belong with them."""

import re
from collections.abc import Iterable
from typing import Any

from htctune.data.chats.turns import NO_MEDIA, as_data, read_tools, read_turns
from htctune.data.columns import SIDE_COLUMNS, fold, is_side_column
from htctune.data.examples import Example, Message, is_answer
from htctune.data.rows import Row, cell_text
from htctune.errors import UserError

TURNS_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"')  # in a table's cell
TEMPLATE_OPTIONS = ("enable_thinking", "thinking", "reasoning_effort")
PREFERENCES = (
    "This is preference data, with better and worse answers, which train.py cannot learn from. examples/trl_dpo.py "
    "can. To learn the better answers alone, name their column with --completion_column, and the questions' "
    "with --prompt_column. If that column holds whole conversations, keep it alone, and name it messages."
)


def read_conversation(row: Row) -> Example | None:
    """Reads a column of messages, or a prompt and a completion. Returns None if there is no answer to learn."""
    example = _conversation(row)
    return example if any(map(is_answer, example.messages or [])) else None


def read_question(row: Row) -> Example | None:
    """Reads a conversation for the model to answer. If the last turn is an answer, it is set aside as the label."""
    example = _conversation(row)
    messages = example.messages or []
    if messages and messages[-1]["role"] == "assistant":
        last = messages.pop()
        example.completion = last["content"].strip()
        example.is_labelled = bool(example.completion) and "tool_calls" not in last
        if "tool_calls" in last:
            row.remarks.append("the answer calls a tool, and is not scored.")
    return example if any(turn["role"] != "system" and turn["content"].strip() for turn in messages) else None


def _conversation(row: Row) -> Example:
    _refuse_other_kinds(row)
    messages = _turns(row, "messages") if "messages" in row.cells else _exchange(row)
    messages = _with_system_prompt(row, _with_history(row, messages))
    example = Example(row.place, messages=messages, options=_template_options(row))
    if (
        "messages" in row.cells
        and (column := row.find(*SIDE_COLUMNS["passage"]))
        and not _is_quoted(row.others[column], messages)
    ):
        raise UserError(
            f"{row.place_of(column)}: this passage is not in the conversation, so the model would learn to answer "
            "without it. Write it into a user's turn, or rename the column if it is no passage."
        )
    return example


def has_preferences(columns: Iterable[str]) -> bool:
    return any(is_side_column(name, "preference") for name in columns)


def _refuse_other_kinds(row: Row) -> None:
    if column := row.find(*SIDE_COLUMNS["media"]):
        raise UserError(
            f"{row.place_of(column)}: the row has an image, sound or video. {NO_MEDIA} "
            "If the answers do not depend on it, remove the column."
        )
    if (column := row.find(*SIDE_COLUMNS["preference"])) and not has_preferences(row.columns.values()):
        raise UserError(f"{row.place_of(column)}: {PREFERENCES} Or remove the column.")
    if (column := row.find(*SIDE_COLUMNS["verdict"])) and str(row.others[column]).lower() == "false":
        raise UserError(
            f"{row.place_of(column)}: this is preference data, and the row is marked as a bad answer, "
            "which the model would learn to give. Remove such rows, or the column if it means something else."
        )
    if column and str(row.others[column]) == "0":
        row.remarks.append(f"the row's {column!r} is 0. If that marks a bad answer, remove it: it is trained like any.")


def _turns(row: Row, role: str, speaker: str | None = None) -> list[Message]:
    """Reads the turns in a cell. With a `speaker`, the cell may also be that speaker's plain text."""
    cell = row.cells[role]
    if speaker and not isinstance(cell, list | dict):
        return [{"role": speaker, "content": row.text(role)}]
    return read_turns([cell] if isinstance(cell, dict) else cell, row.place_of(row.columns[role]), row.remarks)


def _exchange(row: Row) -> list[Message]:
    roles = row.cells.keys() & {"prompt", "completion"}  # a row to predict may lack the second
    are_json = all(TURNS_AS_JSON.match(str(row.cells[role])) for role in roles)
    prompt = _turns(row, "prompt", None if are_json else "user")
    completion = _turns(row, "completion", None if are_json else "assistant") if "completion" in roles else []
    questions = [index for index, turn in enumerate(completion) if turn["role"] == "user"]
    if questions and all(_is_quoted(turn["content"], completion) for turn in prompt):  # it is the whole conversation
        prompt, completion = completion[: questions[-1] + 1], completion[questions[-1] + 1 :]
    if prompt:
        prompt[-1]["content"] = _whole_question(row, prompt[-1]["content"])
    return [message | {"prompt": "yes"} for message in prompt] + completion


def _whole_question(row: Row, question: str) -> str:
    """Joins the prompt with Alpaca's instruction or input, and with a passage such as Dolly's."""
    prompt_column = fold(row.columns["prompt"])
    before = _take_text(row, "instruction") if prompt_column == "input" else ""
    after = row.text("context") if "context" in row.cells else ""
    after = after or (_take_text(row, "input") if prompt_column == "instruction" else "")
    parts = [before, question, after]
    while passage := _take_text(row, "passage"):
        if not any(passage.strip() in part for part in parts):
            parts.append(passage)
    return "\n\n".join(part for part in parts if part.strip())


def _with_history(row: Row, messages: list[Message]) -> list[Message]:
    """Inserts the turns of a history column. Its answers are trained too, as LLaMA-Factory trains them."""
    cell, place = _take(row, "history")
    try:
        history = as_data(cell, place) or []
        if not all(isinstance(item, dict) for item in history):
            pairs = (zip(("user", "assistant"), pair, strict=True) for pair in history)
            history = [{"role": role, "content": content} for pair in pairs for role, content in pair]
    except (ValueError, TypeError):
        raise UserError(
            f'{place}: expected earlier turns, such as [["question", "answer"]]. Rename the column if it is no history.'
        ) from None
    system = messages[:1] if messages and messages[0]["role"] == "system" else []
    return system + read_turns(history, place, row.remarks) + messages[len(system) :]


def _with_system_prompt(row: Row, messages: list[Message]) -> list[Message]:
    system = _take_text(row, "system prompt")
    if not system or not messages:
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if system.strip() not in messages[0]["content"]:
        raise UserError(f"{row.place}: there is a system prompt in a column, and another in the turns. Keep one.")
    return messages


def _template_options(row: Row) -> dict[str, Any]:
    tools = read_tools(*_take(row, "tools"))
    cell, place = _take(row, "options")
    try:
        options = dict(as_data(cell, place) or {})
    except (ValueError, TypeError):
        raise UserError(f'{place}: expected an object, such as {{"enable_thinking": false}}.') from None
    if unknown := [name for name in options if name not in TEMPLATE_OPTIONS]:
        raise UserError(f"{place}: {unknown[0]!r} is not supported. Use only {', '.join(TEMPLATE_OPTIONS)}.")
    return options | ({"tools": tools} if tools else {})


def _take(row: Row, kind: str) -> tuple[Any, str]:
    """Returns the cell of a side column, and its place. The column then counts as used."""
    column = row.find(*SIDE_COLUMNS[kind]) or next((name for name in row.others if is_side_column(name, kind)), None)
    return (row.others.pop(column), row.place_of(column)) if column else (None, row.place)


def _take_text(row: Row, kind: str) -> str:
    cell, place = _take(row, kind)
    text = "\n\n".join(cell_text(part, place) for part in (cell if isinstance(cell, list) else [cell]))
    return text if text.strip() else ""


def _is_quoted(passage: Any, messages: list[Message]) -> bool:
    return isinstance(passage, str) and any(passage.strip() in message["content"] for message in messages)
