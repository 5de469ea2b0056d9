"""Renders a conversation with the model's chat template, and finds the answers in the result."""

from datetime import date
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from htctune.data.examples import Example, Message, is_answer
from htctune.errors import UserError

DEFAULT_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
MARK = "\ue000answer\ue001"  # private-use characters, which no template adds


class ChatRenderer:
    """Needs no generation markers: an answer is whatever changes when it is swapped for a mark."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
        # What the template puts after an answer, such as "<|im_end|>\n". It is trained with the answer.
        self.closing = self._render(exchange).partition(MARK)[2]
        special = [tokenizer.eos_token, *map(str, tokenizer.added_tokens_decoder.values())]
        self.lacks_end_token = not any(token and token.strip() and token in self.closing for token in special)

    def render(self, example: Example) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the range of characters that each answer takes in it."""
        messages = example.messages or []
        answers = [index for index, message in enumerate(messages) if is_answer(message)]
        messages = messages[: answers[-1] + 1]
        try:
            text = self._render(messages)
            spans = [self._span(text, messages, index) for index in answers]
        except TemplateError as error:
            raise UserError(f"{example.place}: the model's chat template refuses this row: {error}") from None
        if self.lacks_end_token:
            text += self.tokenizer.eos_token
            spans[-1] = (spans[-1][0], len(text))
        return text, spans

    def _span(self, text: str, messages: list[Message], index: int) -> tuple[int, int]:
        marked = [*messages[:index], {"role": "assistant", "content": MARK}, *messages[index + 1 :]]
        before, _, after = self._render(marked).partition(MARK)
        start = len(commonprefix([before, text]))
        end = len(text) - len(commonprefix([after[::-1], text[::-1]]))
        return start, end + len(commonprefix([self.closing, text[end:]]))

    def _render(self, messages: list[Message]) -> str:
        turns = [{"role": message["role"], "content": message["content"]} for message in messages]
        # Some templates print today's date, and a resumed run must see the same text.
        return self.tokenizer.apply_chat_template(turns, tokenize=False, strftime_now=_fixed_date)


def _fixed_date(format: str) -> str:
    return date(2025, 1, 1).strftime(format)
