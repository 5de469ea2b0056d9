"""A model's tokenizer with a run's limits. A task uses it to turn examples into tokens."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from htctune.data.chats.renderer import ChatRenderer
from htctune.data.chats.template import DEFAULT_TEMPLATE, REFUSALS
from htctune.data.examples import Example
from htctune.data.rows import Encoded
from htctune.errors import UserError
from htctune.log import log
from htctune.settings import Settings
from htctune.storage.migrations import Rules

NEW_TOKENS = 256
MAX_TARGET_LENGTH = 512


def target_limit(settings: Settings, model_limit: int) -> int:
    return min(settings.max_target_length or MAX_TARGET_LENGTH, model_limit)


def no_place_for(token: str, model_name: str) -> UserError:
    return UserError(
        f"The tokenizer of {model_name} has the token {token!r}, but its weights have no place for it. "
        "Call model.resize_token_embeddings(len(tokenizer)), and save the model again."
    )


class Tokenization:
    def __init__(self, tokenizer: Any, settings: Settings, model_name: str, model_limit: int, rules: Rules) -> None:
        """`model_limit` is the most tokens that the model can take."""
        self.rules = rules
        self.missing_from = 0  # if the model has weights for only some of the tokens, their number
        self.tokenizer, self.model_name, self.model_limit = tokenizer, model_name, model_limit
        self.system_prompt = settings.system_prompt
        self.max_length = min(settings.max_length or tokenizer.model_max_length, model_limit)
        if self.max_length < settings.max_length:
            log.info(f"max_length is lowered from {settings.max_length} to {self.max_length}, the model's limit.")
        self.max_target_length = target_limit(settings, model_limit)
        self.max_new_tokens = settings.max_new_tokens or min(NEW_TOKENS, model_limit // 2)
        self.end_token: str | None = None  # that of an answer, once a chat has been tokenized
        self.is_chat = False  # whether a prompt goes through the chat template

    def tokenize(self, texts: list[Any], **options: Any) -> list[dict[str, Any]]:
        """Tokenizes each text, or pair of texts, at its full length."""
        columns = self.tokenizer(texts, verbose=False, return_attention_mask=False, **options) if texts else {}
        for ids in columns.get("input_ids", []) if self.missing_from else []:
            if (last := max(ids, default=0)) >= self.missing_from:
                raise no_place_for(self.tokenizer.convert_ids_to_tokens(last), self.model_name)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def tokenize_within_limit(self, texts: list[Any]) -> list[Encoded]:
        """Tokenizes up to max_length, and notes in each row whether it was truncated."""
        encodings = self.tokenize(texts)
        too_long = [len(encoding["input_ids"]) > self.max_length for encoding in encodings]
        # Only the tokenizer knows how to shorten a row and keep its special tokens.
        long_texts = [text for text, is_long in zip(texts, too_long, strict=True) if is_long]
        shortened = iter(self.tokenize(long_texts, truncation=True, max_length=self.max_length))
        return [
            (next(shortened) if is_long else whole) | {"is_truncated": is_long}
            for whole, is_long in zip(encodings, too_long, strict=True)
        ]

    def tokenize_texts(self, examples: list[Example]) -> list[Encoded]:
        """Tokenizes each example's text or pair of texts, as a classifier takes it."""
        texts = [example.text if example.pair is None else (example.text, example.pair) for example in examples]
        rows = []
        for example, tokens in zip(examples, self.tokenize_within_limit(texts), strict=True):
            types = None if example.pair is None else tokens.get("token_type_ids")
            rows.append(tokens | {"token_type_ids": types})
        return rows

    def tokenize_chats(self, examples: list[Example]) -> list[tuple[list[int], list[bool]]]:
        """Tokenizes each conversation, and marks the tokens that belong to an answer."""
        rendered = [self._chat.render(self._with_system_prompt(example)) for example in examples]
        texts = [text for text, _ in rendered]  # to which the template has added the special tokens
        encodings = self.tokenize(texts, add_special_tokens=False, return_offsets_mapping=True)
        return [
            (encoding["input_ids"], _lie_within(encoding["offset_mapping"], answers))
            for encoding, (_, answers) in zip(encodings, rendered, strict=True)
        ]

    def tokenize_prompts(self, examples: list[Example]) -> list[Encoded]:
        """Tokenizes prompts for a decoder. A long one loses its middle, so that it still ends in its question."""
        limit = min(self.max_length, self.model_limit - self.max_new_tokens)
        if limit < 2:
            raise UserError(f"--max_new_tokens {self.max_new_tokens} leaves this model no room for a text. Lower it.")
        texts = list(map(self.prompt_for, examples))
        rows = []
        for text, tokens in zip(texts, self.tokenize(texts, add_special_tokens=not self.is_chat), strict=True):
            ids = tokens["input_ids"]
            if ids[-1:] == [self.tokenizer.eos_token_id] and not text.endswith(self.tokenizer.eos_token):
                ids = ids[:-1]  # the tokenizer has ended what is to go on
            kept = ids if len(ids) <= limit else ids[: limit // 2] + ids[limit // 2 - limit :]
            rows.append({"input_ids": kept, "is_truncated": len(ids) > limit})
        return rows

    def prompt_for(self, example: Example) -> str:
        messages = example.messages or [{"role": "user", "content": example.text}]
        if self.is_chat:
            return self._chat.render_question(self._with_system_prompt(replace(example, messages=messages)))
        if len(messages) > 1:
            raise UserError(
                f"{example.place}: the row has several turns, but {self.model_name} is no chat model. "
                "Give it one text to go on from."
            )
        return messages[0]["content"]

    def _with_system_prompt(self, example: Example) -> Example:
        if not self.system_prompt or not example.messages:
            return example
        if example.messages[0]["role"] == "system":
            example.remarks.append(
                "the row has a system prompt of its own, which it keeps in place of --system_prompt."
            )
            return example
        return replace(example, messages=[{"role": "system", "content": self.system_prompt}, *example.messages])

    @cached_property
    def _chat(self) -> ChatRenderer:
        if not self.tokenizer.is_fast:
            raise UserError("This model's tokenizer cannot locate answers in a chat. Train it on a text column.")
        if self.tokenizer.chat_template is None:
            log.info("The model has no chat template, so turns are headed '### User:' and '### Assistant:'.")
            self.tokenizer.chat_template = DEFAULT_TEMPLATE
        trial = "a question and its answer"
        try:
            chat = ChatRenderer(self.tokenizer)
            if self.system_prompt:  # so that it travels with the model
                trial = "--system_prompt, so leave that out"
                self.tokenizer.chat_template = chat.template.with_system_prompt(self.system_prompt)
                chat = ChatRenderer(self.tokenizer)
        except REFUSALS as error:
            raise UserError(f"The chat template of {self.model_name} fails on {trial}: {error}") from None
        self.end_token = chat.template.end_token
        return chat


def _lie_within(tokens: list[tuple[int, int]], spans: list[tuple[int, int]]) -> list[bool]:
    """Tells for each token whether it overlaps a span. Both are ranges of characters."""
    starts, ends = np.array(tokens).T
    ends = np.maximum(ends, starts + 1)  # some tokenizers give a lone space no width
    return np.any([(ends > start) & (starts < end) for start, end in spans], axis=0).tolist()
