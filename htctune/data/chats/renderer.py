"""Renders a conversation with the model's chat template, and finds the answers in the result.

An answer is what the template adds to its own generation prompt when that answer is the last turn, since this is what
the model will have to generate. Many templates shorten earlier answers, by their reasoning above all. That is put back.
"""

import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from htctune.data.chats.template import ANSWER, INLINE_REASONING, MARK, REFUSALS, Template
from htctune.data.examples import Example, Message, is_answer
from htctune.data.rows import NO_TEXT
from htctune.errors import UserError

BEFORE, INSIDE = "Zq7beforeZq7", "Zq7insideZq7"  # marks in the turn before an answer, and in the answer
HALF_A_TAG = re.compile(r"[<\[][^>\]\s]{0,30}\Z")
LACKS_OPENING = "when the model is used, its template will open the answer with {!r}, which this one lacks."

Spans = list[tuple[int, int]]  # ranges of characters


@dataclass
class _Answer:
    start: int  # from here to `end`, the whole conversation's text gives way to `opening`
    end: int
    opening: str
    context: int  # how much of `opening` is not the model's to generate
    written: str


class ChatRenderer:
    """Needs no generation markers in the template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.template = Template(tokenizer)
        self.closing = self.template.closing
        self.lacks_end_token = not self.template.own_end_token
        self._left_out: dict[int, list[str]] = {}  # for each shape of conversation

    def render(self, example: Example) -> tuple[str, Spans]:
        """Returns the text, and the range of characters that each answer takes in it."""
        messages = list(example.messages or [])
        while not is_answer(messages[-1]):
            messages.pop()
            example.remarks.append("the turns after the last answer are left out, since nothing is learnt from them.")
        try:
            self._refuse_what_is_left_out(replace(example, messages=messages))
            text, spans = self._stitch(messages, example.options, example.remarks)
        except REFUSALS as error:
            raise UserError(f"{example.place}: the model's chat template refuses this row: {error}") from None
        if NO_TEXT.search(text):  # the turns' own texts have been checked
            raise UserError(f"{example.place}: a tool or a tool call holds characters that are no text. Remove them.")
        if any(reasoning.strip() not in text for reasoning in map(_reasoning_of, messages)):
            example.remarks.append("the model's chat template leaves reasoning out, so the model does not see it.")
        return text, spans

    def render_question(self, example: Example) -> str:
        """Returns the prompt that the model generates from."""
        messages = example.messages or []
        try:
            self._refuse_what_is_left_out(replace(example, messages=[*messages, ANSWER]))
            turns = list(map(self.template.as_turn, messages))
            return self.template.render(turns, add_generation_prompt=True, **example.options)
        except REFUSALS as error:
            raise UserError(f"{example.place}: the model's chat template refuses this row: {error}") from None

    def _stitch(self, messages: list[Message], options: dict[str, Any], remarks: list[str]) -> tuple[str, Spans]:
        turns = list(map(self.template.as_turn, messages))
        whole = self.template.render(turns, **options)
        text, copied, answers = "", 0, []
        for index in (index for index, message in enumerate(messages) if is_answer(message)):
            answer = self._as_last_turn(whole, turns, index, options, remarks)
            answer = answer or self._in_place(whole, turns, index, options)
            text += whole[copied : answer.start]
            answers.append((len(text) + answer.context, answer.written, index))
            text, copied = text + answer.opening, answer.end
        text += whole[copied:]

        spans = []
        for start, written, index in answers:
            if self.template.next_token:
                written += self.template.token_after(turns[: index + 1]) or self.template.next_token
            elif self.lacks_end_token:
                written += self.tokenizer.eos_token
            if index == len(turns) - 1:
                text = text[:start] + written
            shared = commonprefix([written, text[start : start + len(written)]])
            spans.append((start, start + len(shared if shared == written else HALF_A_TAG.sub("", shared))))
        return text, spans

    def _as_last_turn(
        self, whole: str, turns: list[Message], index: int, options: dict[str, Any], remarks: list[str]
    ) -> _Answer | None:
        """Finds an answer by rendering it as the last turn.

        Returns None if the template does not take the conversation up to here, or the marks change its output.
        """
        if index == 0:
            return None
        marked = list(turns)
        marked[index - 1] = _marked(turns[index - 1], BEFORE)
        marked[index] = _marked(turns[index], INSIDE)
        try:
            prompt = self.template.render(marked[:index], add_generation_prompt=True, **options)
            alone = self.template.render(marked[: index + 1], **options)
            within = alone if index == len(turns) - 1 else self.template.render(marked, **options)
            asked, answered = _between(prompt, BEFORE), _between(alone, BEFORE)
            opening = _between(alone, BEFORE, INSIDE)
            start, end = len(_between(within, "", BEFORE)), len(_between(within, "", INSIDE))
        except REFUSALS:
            return None
        if _between(within, "") != whole:
            return None

        context = len(commonprefix([asked, answered]))
        if context < len(asked):
            context = len(HALF_A_TAG.sub("", asked[:context]))
            remarks.append(LACKS_OPENING.format(asked[context:][:60]))
        return _Answer(start, end, opening, context, answered[context:])

    def _in_place(self, whole: str, turns: list[Message], index: int, options: dict[str, Any]) -> _Answer:
        """Finds an answer as the text that changes when it is swapped for a mark."""
        swapped = [*turns[:index], {"role": "assistant", "content": MARK}, *turns[index + 1 :]]
        before, _, after = self.template.render(swapped, **options).partition(MARK)
        start = len(commonprefix([before, whole]))
        end = len(whole) - len(commonprefix([after[::-1], whole[::-1]]))
        return _Answer(start, start, "", 0, whole[start:end] + self.closing)

    def _refuse_what_is_left_out(self, example: Example) -> None:
        """Refuses a row if the template would skip a part of it.

        Many templates silently skip what they have no place for. Marks in place of the texts show what.
        """
        messages, options, kinds = _skeleton(example)
        shape = hash(repr((messages, bool(options.get("tools")), sorted(options))))
        if shape not in self._left_out:
            text, _ = self._stitch(messages, options, [])
            self._left_out[shape] = [kind for mark, kind in kinds.items() if mark not in text]
        for kind in self._left_out[shape]:
            if kind != "name":
                raise UserError(
                    f"{example.place}: the model's chat template would leave out this row's {kind}. "
                    "Choose a model whose template takes that, or write it into the text of another turn."
                )
            example.remarks.append("the model's chat template does not use the 'name' of a turn.")


def _skeleton(example: Example) -> tuple[list[Message], dict[str, Any], dict[str, str]]:
    """Returns the conversation and its options with a mark for each part, and what kind of part each mark is."""
    kinds: dict[str, str] = {}

    def mark(kind: str) -> str:
        kinds[name := f"{MARK}{len(kinds)}x"] = kind
        return name

    messages = []
    for message in example.messages or []:
        role = message["role"]
        kind = {"system": "system prompt", "tool": "tool result"}.get(role, f"{role} turn")
        turn = {
            "role": role,
            "content": mark("text beside a tool call" if "tool_calls" in message else kind)
            if message["content"].strip()
            else "",
        }
        turn |= {"prompt": "yes"} if "prompt" in message else {}
        turn |= {"name": mark("name")} if "name" in message and role != "tool" else {}
        turn |= {"tool_call_id": "call00000"} if role == "tool" else {}
        if "tool_calls" in message:
            functions = [{"name": mark("tool calls"), "arguments": {}} for _ in message["tool_calls"]]
            turn["tool_calls"] = [{"id": "call00000", "type": "function", "function": each} for each in functions]
        messages.append(turn)
    options = dict(example.options)
    if tools := options.get("tools"):
        options["tools"] = [tools[0] | {"function": tools[0]["function"] | {"name": mark("tools")}}]
    return messages, options, kinds


def _marked(turn: Message, mark: str) -> Message:
    """Puts the mark where no template trims or looks for a tag: before the first space or after the first letter."""

    def insert(text: str) -> str:
        found = re.search(r"\S(?=\s+\S)", text) or re.search(r"\S", text)
        return text[: found.end()] + mark + text[found.end() :] if found else text

    if "tool_calls" not in turn:
        return turn | {"content": insert(turn["content"])}
    first, *others = turn["tool_calls"]
    function = first["function"] | {"name": insert(first["function"]["name"])}
    return turn | {"tool_calls": [first | {"function": function}, *others]}


def _between(text: str, first_mark: str, last_mark: str | None = None) -> str:
    """Returns the text between two marks, without any marks. Raises ValueError if the template has left one out."""
    part = text[text.index(first_mark) : text.index(last_mark) if last_mark else None]
    return part.replace(BEFORE, "").replace(INSIDE, "")


def _reasoning_of(message: Message) -> str:
    inline = message["role"] == "assistant" and INLINE_REASONING.fullmatch(message["content"])
    return message.get("reasoning") or (inline[1] if inline else "")
