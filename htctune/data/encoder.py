"""Loads the tokenizer, with which a task turns examples into tokens."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from htctune.data.chat import ChatRenderer
from htctune.data.examples import Example
from htctune.data.model_facts import (
    has_lost_its_output_layer,
    is_adapter_for_4_bits,
    is_saved_in_4_bits,
    length_limit,
    longest_answer,
    refuse_unfit_for_4_bits,
    refuse_unfit_for_sharding,
)
from htctune.data.rows import Encoded
from htctune.data.sources import ModelSource
from htctune.data.template import DEFAULT_TEMPLATE, REFUSALS
from htctune.errors import UserError, first_line
from htctune.log import log
from htctune.settings import Settings

NEW_TOKENS = 256


class Encoder:
    def __init__(self, model: ModelSource, settings: Settings, task: Any) -> None:
        self.model, self.task, self.system_prompt = model, task, settings.system_prompt
        self.end_token: str | None = None  # that of an answer, once a chat has been tokenized
        try:
            self.config = AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
            self.tokenizer = tokenizer = AutoTokenizer.from_pretrained(model.tokenizer_folder, trust_remote_code=False)
        except Exception as error:  # for a damaged file, the tokenizers library raises just that
            raise UserError(f"Cannot load {model.name}: {first_line(error)}") from None
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise UserError(f"{model.name} has no tokenizer files. Save the tokenizer beside the model.")
        if reason := task.why_unfit(self.config):
            raise UserError(f"Cannot use {model.name} for --task {settings.task}: {reason}. Choose another.")
        if task.writes_text and has_lost_its_output_layer(self.config) and settings.old_run is None:
            raise UserError(
                f"{model.name} was saved as a classifier, without the output layer that it would need to write. "
                "Name the model that it was trained from."
            )
        if settings.load_in_4bit:
            refuse_unfit_for_4_bits(model, self.config, is_training=bool(settings.lora_rank))
        elif is_adapter_for_4_bits(model) and not is_saved_in_4_bits(model):
            log.warning(f"{model.name} was trained in 4 bits. On its unrounded base, it answers a little differently.")
        if settings.fsdp:
            refuse_unfit_for_sharding(model, self.config)
        task.set_up_tokenizer(tokenizer, model.name)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token

        self.max_length = min(settings.max_length or tokenizer.model_max_length, length_limit(self.config, tokenizer))
        if self.max_length < settings.max_length:
            log.info(f"max_length is lowered from {settings.max_length} to {self.max_length}, the model's limit.")
        self.max_target_length = longest_answer(settings, self.config, tokenizer)
        self.is_chat = getattr(settings, "is_chat", False)  # whether a question goes through the template
        self.max_new_tokens = settings.max_new_tokens or min(NEW_TOKENS, length_limit(self.config, tokenizer) // 2)

    def encode(self, examples: list[Example]) -> list[tuple[Encoded, bool]]:
        """For each example, its tokens and whether they were truncated."""
        return self.task.encode(examples, self)

    def tokenize(self, texts: list[Any], **options: Any) -> list[dict[str, Any]]:
        """Each text, or pair of texts, at its full length."""
        columns = self.tokenizer(texts, verbose=False, return_attention_mask=False, **options) if texts else {}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def tokenize_within_limit(self, texts: list[Any]) -> list[tuple[dict[str, Any], bool]]:
        """Likewise up to max_length, and whether it was truncated."""
        encodings = self.tokenize(texts)
        too_long = [len(encoding["input_ids"]) > self.max_length for encoding in encodings]
        # Only the tokenizer knows how to shorten a row and keep its special tokens.
        long_texts = [text for text, is_long in zip(texts, too_long, strict=True) if is_long]
        shortened = iter(self.tokenize(long_texts, truncation=True, max_length=self.max_length))
        return [
            (next(shortened) if is_long else whole, is_long) for whole, is_long in zip(encodings, too_long, strict=True)
        ]

    def tokenize_texts(self, examples: list[Example]) -> list[tuple[Encoded, bool]]:
        """Likewise each example's text or pair of texts, as a classifier takes it."""
        texts = [example.text if example.pair is None else (example.text, example.pair) for example in examples]
        rows = []
        for example, (tokens, is_truncated) in zip(examples, self.tokenize_within_limit(texts), strict=True):
            types = None if example.pair is None else tokens.get("token_type_ids")
            rows.append(({"input_ids": tokens["input_ids"], "token_type_ids": types}, is_truncated))
        return rows

    def tokenize_chats(self, examples: list[Example]) -> list[tuple[list[int], list[bool]]]:
        """Each conversation's tokens, and which of them belong to an answer."""
        rendered = [self._chat.render(self._with_system_prompt(example)) for example in examples]
        texts = [text for text, _ in rendered]  # to which the template has added the special tokens
        encodings = self.tokenize(texts, add_special_tokens=False, return_offsets_mapping=True)
        return [
            (encoding["input_ids"], _lie_within(encoding["offset_mapping"], answers))
            for encoding, (_, answers) in zip(encodings, rendered, strict=True)
        ]

    def tokenize_prompts(self, examples: list[Example]) -> list[tuple[Encoded, bool]]:
        """For a decoder to go on from. One that is too long loses its middle, so that it still ends in a question."""
        limit = min(self.max_length, length_limit(self.config, self.tokenizer) - self.max_new_tokens)
        if limit < 2:
            raise UserError(f"--max_new_tokens {self.max_new_tokens} leaves this model no room for a text. Lower it.")
        texts = list(map(self.prompt_for, examples))
        rows = []
        for text, tokens in zip(texts, self.tokenize(texts, add_special_tokens=not self.is_chat), strict=True):
            ids = tokens["input_ids"]
            if ids[-1:] == [self.tokenizer.eos_token_id] and not text.endswith(self.tokenizer.eos_token):
                ids = ids[:-1]  # the tokenizer has ended what is to go on
            kept = ids if len(ids) <= limit else ids[: limit // 2] + ids[limit // 2 - limit :]
            rows.append(({"input_ids": kept}, len(ids) > limit))
        return rows

    def prompt_for(self, example: Example) -> str:
        messages = example.messages or [{"role": "user", "content": example.text}]
        if self.is_chat:
            return self._chat.render_question(self._with_system_prompt(replace(example, messages=messages)))
        if len(messages) > 1:
            raise UserError(
                f"{example.place}: the row has several turns, but {self.model.name} is no chat model. "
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
            raise UserError(f"The chat template of {self.model.name} fails on {trial}: {error}") from None
        self.end_token = chat.template.end_token
        return chat


def _lie_within(tokens: list[tuple[int, int]], spans: list[tuple[int, int]]) -> list[bool]:
    """Whether each token overlaps a span. Both are ranges of characters."""
    starts, ends = np.array(tokens).T
    ends = np.maximum(ends, starts + 1)  # some tokenizers give a lone space no width
    return np.any([(ends > start) & (starts < end) for start, end in spans], axis=0).tolist()
