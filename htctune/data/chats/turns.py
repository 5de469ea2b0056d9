"""Reads the turns of a conversation, as OpenAI, ShareGPT and LLaMA-Factory write them."""

import json
from typing import Any

from htctune.data.examples import Message
from htctune.data.formats.json_rows import with_numbers
from htctune.data.rows import cell_text, has_content
from htctune.errors import UserError

ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant")
ROLES |= dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool")
WEIGHTS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
MAX_NESTING = 40
NO_MEDIA = "The kit trains on text alone, and the model would learn to answer without it."


def read_turns(cell: Any, place: str, remarks: list[str]) -> list[Message]:
    try:
        return [_read_turn(dict(turn.items()), place, remarks) for turn in as_data(cell, place) or []]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(
            f'{place}: expected a list such as [{{"role": "user", "content": "..."}}]. In a table, write it with '
            "json.dumps. Do that too with an object that the model is to read or write as text."
        ) from None


def read_tools(cell: Any, place: str) -> list[dict[str, Any]]:
    """Reads a cell's tools into OpenAI's form, which chat templates expect."""
    try:
        tools = _as_list(with_numbers(as_data(cell, place)) or [])
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        if all(isinstance(tool["function"]["name"], str) for tool in tools):
            return tools
    except (ValueError, TypeError, KeyError):
        pass
    raise UserError(
        f'{place}: expected a list of tools, such as [{{"type": "function", "function": {{"name": "f"}}}}].'
    )


def as_data(cell: Any, place: str) -> Any:
    """Returns the list or object in a cell, which in a table is JSON. An empty cell gives None."""
    try:
        data = json.loads(cell) if isinstance(cell, str) and cell.strip() else cell
        _limit_nesting(data, MAX_NESTING)
    except RecursionError:
        raise UserError(f"{place}: the cell is nested more than {MAX_NESTING} deep. Is it the right column?") from None
    return data if has_content(data) else None


def _read_turn(turn: dict[str, Any], place: str, remarks: list[str]) -> Message:
    """Takes each field that it knows out of `turn`."""

    def take(*names: str) -> Any:
        values = [value for value in [turn.pop(name, None) for name in names] if value is not None]
        return next(iter([*filter(has_content, values), *values]), None)

    speaker = take("role", "from").strip().lower()
    if speaker not in ROLES:
        raise UserError(f"{place}: unknown role {speaker[:40]!r}. Use system, user, assistant or tool.")
    content, calls = take("content", "value"), take("tool_calls") or take("function_call")
    if speaker == "function_call":
        content, calls = None, content
    if content is None and not calls and any(isinstance(value, str | list) for value in turn.values()):
        raise KeyError("content")  # its text has another name
    message: Message = {"role": ROLES[speaker], "content": _read_content(content, ROLES[speaker], place)}

    if calls and (calls := as_data(calls, place)):
        message["tool_calls"] = [_read_call(call, place, number) for number, call in enumerate(_as_list(calls))]
    texts = {"reasoning": take("reasoning_content", "reasoning", "thinking")}
    for field, value in (texts | {"name": take("name"), "tool_call_id": take("tool_call_id")}).items():
        if has_content(value):
            message[field] = cell_text(value, place)
    if (weight := take("weight", "loss", "train", "training")) is not None and message["role"] == "assistant":
        if str(weight).lower() not in WEIGHTS:
            raise UserError(f"{place}: a turn's weight must be 0 (context) or 1 (trained), not {str(weight)[:20]}.")
        if not WEIGHTS[str(weight).lower()]:
            message["prompt"] = "yes"
    for field in (field for field, value in turn.items() if has_content(value)):
        if field.removesuffix("s") in ("image", "video", "audio"):
            raise UserError(f"{place}: a turn has an image, sound or video, in {field!r}. {NO_MEDIA}")
        remarks.append(f"the field {field[:40]!r} of a turn is not used.")
    return message


def _read_content(content: Any, role: str, place: str) -> str:
    is_in_parts = isinstance(content, list) and all(
        isinstance(part, dict) and {"type", "text"} & part.keys() for part in content
    )
    if is_in_parts:
        for part in content:
            if part.get("type", "text") not in ("text", "input_text", "output_text"):
                raise UserError(f"{place}: a turn has a part of the kind {part['type'][:40]!r}. {NO_MEDIA}")
        content = "".join(part["text"] for part in content)
    elif role == "tool" and isinstance(content, list | dict):
        content = json.dumps(with_numbers(content), ensure_ascii=False)
    return cell_text(content, place)


def _read_call(call: Any, place: str, number: int) -> dict[str, Any]:
    function = call.get("function", call)
    try:
        arguments = as_data(function.get("arguments", function.get("parameters")), place)
        arguments = with_numbers(as_data(arguments, place) or {})  # some files have made it JSON twice
        function = {"name": function["name"].strip(), "arguments": dict(arguments.items())}
    except (ValueError, KeyError, AttributeError):
        raise UserError(f"{place}: a tool call needs a name, and arguments that are a JSON object.") from None
    return {"id": str(call.get("id") or f"call{number:05}"), "type": "function", "function": function}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _limit_nesting(data: Any, depth: int) -> None:
    if not depth:
        raise RecursionError
    for item in data.values() if isinstance(data, dict) else data if isinstance(data, list) else []:
        _limit_nesting(item, depth - 1)
