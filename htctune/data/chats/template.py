"""A model's chat template: the form in which it takes reasoning and tool calls, and how it ends an answer."""

import json
import re
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import product
from typing import Any

from jinja2 import TemplateError

from htctune.data.examples import Message, is_answer

DEFAULT_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
MARK = "Zq7markZq7"  # letters that no template adds, escapes or trims
REFUSALS = (
    TemplateError,
    TypeError,
    ValueError,
    LookupError,
)  # what a template raises at turns that it was not written for
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
INLINE_REASONING = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*(\S.*)", re.DOTALL)
DISGUISED_END = "</Zq7think>"  # some templates cut an answer at </think>
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

QUESTION = {"role": "user", "content": "?"}
ANSWER = {"role": "assistant", "content": MARK}
CALL = {"id": "call00000", "type": "function", "function": {"name": MARK, "arguments": {"key": "value"}}}


class Template:
    """Each fact is found by trying the template, so no model is known by name."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.takes_parts = False  # some models that see images take a text only in a list
        self.takes_parts = not self._shows([QUESTION, ANSWER])
        if not self._shows([QUESTION, ANSWER]):
            self.takes_parts = False
            raise ValueError(f"it gives {self.render([QUESTION, ANSWER])[:80]!r}, without the answer.")
        # What follows an answer, such as "<|im_end|>\n". It is trained with the answer.
        self.closing = self.render([QUESTION, ANSWER]).partition(MARK)[2]
        self.own_end_token = self._first_token_in(self.closing)
        # GLM has none, and ends an answer by opening the next turn.
        self.next_token = None if self.own_end_token else self.token_after([QUESTION, ANSWER])
        self.end_token: str = self.own_end_token or self.next_token or tokenizer.eos_token

    def render(self, turns: list[Message], **options: Any) -> str:
        source = self.tokenizer.get_chat_template(tools=options.get("tools"))
        # Some templates print today's date, and a resumed run must see the same text.
        source = TODAY.sub(lambda call: repr(date(2025, 1, 1).strftime(call[2])), source)
        if self.takes_parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"] or ""}]} for turn in turns]
        text = self.tokenizer.apply_chat_template(turns, chat_template=source, tokenize=False, **options)
        return text.replace(DISGUISED_END, "</think>")

    def as_turn(self, message: Message) -> Message:
        """Returns the message in the form that this template takes."""
        turn: Message = {name: message[name] for name in ("role", "content", "name", "tool_call_id") if name in message}
        reasoning = message.get("reasoning")
        if self._reasoning_form == "inline" and is_answer(message):
            block = f"<think>\n{reasoning.strip()}\n</think>\n\n" if reasoning else ""
            turn["content"] = (block + turn["content"]).replace("</think>", DISGUISED_END)
        inline = message["role"] == "assistant" and INLINE_REASONING.fullmatch(message["content"])
        if inline and not reasoning and self._reasoning_form == "field":
            reasoning, turn["content"] = inline[1].strip("\n"), inline[2]
        if reasoning and self._reasoning_form != "inline":
            turn |= dict.fromkeys(REASONING_FIELDS, reasoning)
        return _with_calls(turn, message["tool_calls"], *self._call_form) if "tool_calls" in message else turn

    def with_system_prompt(self, prompt: str) -> Any:
        """Returns the template's source, made to add the system prompt to a conversation that has none."""
        content = [{"type": "text", "text": prompt}] if self.takes_parts else prompt
        turn = json.dumps({"role": "system", "content": content}, ensure_ascii=False)
        opening = "{% if messages[0]['role'] != 'system' %}{% set messages = [" + turn + "] + messages %}{% endif %}"
        source = self.tokenizer.chat_template
        return {name: opening + each for name, each in source.items()} if isinstance(source, dict) else opening + source

    def token_after(self, turns: list[Message]) -> str | None:
        """Returns the special token that would open the next turn."""
        following = {"role": "tool", "content": "?"} if "tool_calls" in turns[-1] else QUESTION
        with suppress(*REFUSALS):
            last = turns[-1] | {"content": MARK}
            alone, followed = (self.render([*turns[:-1], last, *more]).partition(MARK)[2] for more in ([], [following]))
            rest = followed.removeprefix(alone)
            if (token := self._first_token_in(rest)) and rest.startswith(token):
                return token
        return None

    def _shows(self, turns: list[Message]) -> bool:
        with suppress(*REFUSALS):
            return MARK in self.render(turns)
        return False

    def _first_token_in(self, text: str) -> str | None:
        added = self.tokenizer.added_tokens_decoder.values()
        found = [token for token in added if token.content.strip() and token.content in text]
        first = min(found, key=lambda t: (not t.special, text.index(t.content), -len(t.content)), default=None)
        if first is None:
            return self.tokenizer.eos_token if self.tokenizer.eos_token in text else None
        return first.content

    @cached_property
    def _reasoning_form(self) -> str:
        """The template's form of reasoning: a "field", "inline" between <think> tags, or "none" if it is left out."""
        if self._shows([QUESTION, ANSWER | {"content": "!"} | dict.fromkeys(REASONING_FIELDS, MARK)]):
            return "field"
        opening = self.render([QUESTION | {"content": MARK}, ANSWER]).split(MARK)[-2]
        has_own_form = "think" in opening or "<|channel>" in self.tokenizer.get_chat_template()
        return "none" if has_own_form else "inline"

    @cached_property
    def _call_form(self) -> tuple[bool, str | None]:
        """Finds whether a call's arguments go as JSON text, and what stands for no content beside it."""
        for as_text, no_content in product((False, True), ("", None)):
            with suppress(*REFUSALS):
                turn = _with_calls(ANSWER | {"content": ""}, [CALL], as_text, no_content)
                text = self.render([QUESTION, turn])
                if MARK in text and "{'key': 'value'}" not in text:  # which is Python's form, and no JSON
                    return as_text, no_content
        return False, ""


def _with_calls(turn: Message, calls: list[dict[str, Any]], as_text: bool, no_content: str | None) -> Message:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return turn | {
        "content": turn["content"] or no_content,
        "tool_calls": list(map(written, calls)) if as_text else calls,
    }
