"""A language model that learns the answers of a chat, or all of a plain text."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

from htctune.data.columns import Layout
from htctune.data.conversations import PREFERENCES, has_preferences, read_conversation, read_question
from htctune.data.examples import Example, text_of, within_limit
from htctune.data.model_facts import has_model
from htctune.data.rows import Encoded, Row
from htctune.errors import UserError
from htctune.scores.scoring import Answer
from htctune.scores.texts import Texts
from htctune.settings import Settings
from htctune.tasks.task import NO_LABEL, WRITING_SETTINGS, Backward, Task, Tensor, is_built_for


class Causal(Task):
    summary = "A language model: the answers of a chat, or plain text."
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sample = "data/chat.jsonl"
    own_settings = (*WRITING_SETTINGS, "system_prompt")
    column_advice = "Name yours with --prompt_column and --completion_column, or with --text_column."

    model_class = "AutoModelForCausalLM"
    lora_type = "CAUSAL_LM"
    runs_flat = True
    writes_text = True
    model_takes_target_count = True
    higher_is_better: ClassVar = {"loss": False, "perplexity": False}
    scoring = Texts

    @staticmethod
    def layouts(settings: Settings) -> list[Layout]:
        text = {"text": settings.text_column}
        prompt, completion = settings.prompt_column, settings.completion_column
        exchange = {"prompt": prompt or "prompt", "completion": completion or "completion"}
        if prompt or completion:
            return [exchange]
        if settings.text_column != "text":
            return [text]
        alpaca = {"prompt": "instruction", "completion": "output"}
        chats = [{"messages": "messages"}, {"messages": "conversations"}]
        dolly = {"prompt": "instruction", "completion": "response"}
        return [*chats, alpaca | {"context": "input"}, alpaca, exchange, text, dolly]

    @classmethod
    def advice_for(cls, columns: Sequence[str]) -> str:
        return PREFERENCES if has_preferences(columns) else super().advice_for(columns)

    @staticmethod
    def example(row: Row, encoding: str) -> Example | None:
        if "text" in row.cells:
            example = within_limit(Example(row.place, text_of(row, "text", encoding)))
            return example if example.text.strip() else None
        return read_conversation(row, encoding)

    @staticmethod
    def set_up_tokenizer(tokenizer: Any, model_name: str) -> None:
        if tokenizer.eos_token is None:
            raise UserError(f"{model_name} has no end token, so it is no language model. Choose another.")

    @staticmethod
    def encode(examples: list[Example], encoder: Any) -> list[tuple[Encoded, bool]]:
        chats = iter(encoder.tokenize_chats([example for example in examples if example.messages]))
        texts = iter(encoder.tokenize([example.text for example in examples if not example.messages]))
        tokenizer, limit = encoder.tokenizer, encoder.max_length
        rows = []
        for example in examples:
            ids, trained = (
                next(chats) if example.messages else _all_trained(next(texts)["input_ids"], example.text, tokenizer)
            )
            trained[0] = False  # nothing comes before the first token to predict it from
            rows.append(({"input_ids": ids[:limit], "trained": trained[:limit]}, len(ids) > limit))
        return rows

    @staticmethod
    def show(row: Encoded, tokenizer: Any) -> str:
        parts = []
        for is_trained, run in itertools.groupby(
            zip(row["trained"], row["input_ids"], strict=True), lambda pair: pair[0]
        ):
            text = tokenizer.decode([token for _, token in run])
            parts.append(f"⟦{text}⟧" if is_trained else text)
        return f"{''.join(parts)!r}\ntrained on: what stands between ⟦ and ⟧"

    @staticmethod
    def targets(rows: list[Encoded]) -> int:
        return sum(sum(row["trained"]) for row in rows)

    @staticmethod
    def has_targets(row: Encoded) -> bool:
        return row.get("trained") is not None

    @classmethod
    def question(cls, row: Row, encoding: str) -> Example | None:
        return cls.example(row, encoding) if "text" in row.cells else read_question(row, encoding)

    @staticmethod
    def truth(example: Example) -> str:
        return example.answer

    @staticmethod
    def check_question(example: Example, encoder: Any) -> None:
        encoder.prompt_for(example)

    @staticmethod
    def encode_questions(examples: list[Example], encoder: Any) -> list[tuple[list[Encoded], bool]]:
        return [([row], is_truncated) for row, is_truncated in encoder.tokenize_prompts(examples)]

    @staticmethod
    def was_learnt_by(config: dict[str, Any]) -> bool:
        writes = is_built_for(config, "ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
        return writes and not config.get("is_encoder_decoder")

    @classmethod
    def model_class_for(cls, config: Any) -> str:
        """Some models that also see images, such as Mistral 3, have no class for text alone."""
        sees_images = not has_model(cls.model_class, config) and has_model(cls.model_class, config.get_text_config())
        return "AutoModelForImageTextToText" if sees_images else cls.model_class

    @classmethod
    def usage(cls, tokenizer: Any) -> str:
        question = (
            '[{"role": "user", "content": "Your question"}]' if tokenizer.chat_template else '"Your opening words"'
        )
        return (
            "from transformers import pipeline\n\n"
            'write = pipeline("text-generation", model=folder, tokenizer=folder)\n'
            f"print(write({question}, return_full_text=False))"
        )

    @classmethod
    def why_unfit(cls, config: Any) -> str | None:
        if config.is_encoder_decoder:
            return "it has an encoder and a decoder, which is for --task seq2seq"
        if reason := super().why_unfit(config):
            return reason
        if has_model("AutoModelForMaskedLM", config) and not getattr(config, "is_decoder", False):
            return "it is an encoder, which sees the tokens that it should predict"
        return None

    @staticmethod
    def set_up_model(model: Any, tokenizer: Any, settings: Settings) -> None:
        """Its padding token stays as its makers set it."""

    def __init__(self, *args: Any) -> None:
        from htctune.worker.output_head import OutputHead

        super().__init__(*args)
        self.output_head = OutputHead(self.model, self.autocast)

    def labels(self, row: Encoded) -> Any:
        return [
            token if is_trained else NO_LABEL
            for token, is_trained in zip(row["input_ids"], row["trained"], strict=True)
        ]

    def loss(self, micro_batch: list[Encoded], backward: Backward | None = None) -> Tensor:
        def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
            if not backward:
                self.count(logits, labels)
            return self.summed_loss(logits, labels)

        # Padding is on the right, where no real token looks, so no attention mask is needed.
        batch = self._on_the_host([{"input_ids": row["input_ids"], "labels": self.labels(row)} for row in micro_batch])
        return self.output_head.loss(batch["input_ids"], batch["labels"], loss_of, backward)

    def metrics(self, loss: float) -> dict[str, float]:
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def predict(self, rows: list[Encoded], tokenizer: Any, max_new_tokens: int | None = None) -> list[Answer]:
        """Greedily, what follows the tokens before the row's first trained one."""
        from htctune.worker.generation import continue_greedily

        prompts = [row["input_ids"][: row["trained"].index(True) if self.has_targets(row) else None] for row in rows]
        with self.autocast():
            return continue_greedily(self.model, tokenizer, prompts, max_new_tokens)


def _all_trained(ids: list[int], text: str, tokenizer: Any) -> tuple[list[int], list[bool]]:
    """With one start token and one end token, also if the text was written with them."""
    start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    if ids[:2] == [start, start]:
        ids = ids[1:]
    if not text.rstrip().endswith(tokenizer.eos_token):
        ids = ids if ids[-1:] == [end] else [*ids, end]
    elif ids.count(end) > text.count(tokenizer.eos_token) + (start == end):  # the tokenizer has added another
        ids = ids[:-1]
    return ids, [True] * len(ids)
