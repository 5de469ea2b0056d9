"""--task causal. A decoder learns the answers of a chat, or all of a plain text."""

import itertools
from typing import TYPE_CHECKING, Any

from htctune.data.chats.conversations import read_conversation, read_question
from htctune.data.columns import Layout
from htctune.data.examples import Example
from htctune.data.rows import NO_LABEL, Encoded, Row
from htctune.models.heads import CausalHead
from htctune.tasks.generating import GENERATING_SETTINGS, Generating
from htctune.trainer.task_loss import Backward, Prediction

if TYPE_CHECKING:
    from torch import Tensor

    from htctune.data.tokenization import Tokenization


class Causal(Generating):
    """A language model: the answers of a chat, or plain text."""

    name = "causal"
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    multilingual_model = "Qwen/Qwen2.5-0.5B-Instruct"
    sample = "data/chat.jsonl"
    own_settings = (*GENERATING_SETTINGS, "system_prompt")
    column_advice = "Name yours with --prompt_column and --completion_column, or with --text_column."
    min_steps = 0  # a language model needs no new head, and would learn few rows by heart
    head = CausalHead()
    runs_flat = model_takes_target_count = True

    def columns(self) -> list[Layout]:
        settings = self.settings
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

    def parse(self, row: Row) -> Example | None:
        if "text" in row.cells:
            example = Example(row.place, row.text("text"))
            return example if example.text.strip() else None
        return read_conversation(row)

    def encode(self, examples: list[Example], tokenization: "Tokenization") -> list[Encoded]:
        chats = iter(tokenization.tokenize_chats([example for example in examples if example.messages]))
        texts = iter(tokenization.tokenize([example.text for example in examples if not example.messages]))
        tokenizer, limit = tokenization.tokenizer, tokenization.max_length
        rows = []
        for example in examples:
            ids, trained = (
                next(chats) if example.messages else _all_trained(next(texts)["input_ids"], example.text, tokenizer)
            )
            trained[0] = False  # nothing comes before the first token to predict it from
            rows.append({"input_ids": ids[:limit], "trained": trained[:limit], "is_truncated": len(ids) > limit})
        return rows

    def row_types(self) -> dict[str, str]:
        return {"input_ids": "list of int32", "trained": "list of bool"}

    def show(self, row: Encoded, tokenizer: Any) -> str:
        parts = []
        for is_trained, run in itertools.groupby(
            zip(row["trained"], row["input_ids"], strict=True), lambda pair: pair[0]
        ):
            text = tokenizer.decode([token for _, token in run])
            parts.append(f"⟦{text}⟧" if is_trained else text)
        return f"{''.join(parts)!r}\ntrained on: what stands between ⟦ and ⟧"

    def count_targets(self, rows: list[Encoded]) -> int:
        return sum(sum(row["trained"]) for row in rows)

    def has_targets(self, row: Encoded) -> bool:
        return row.get("trained") is not None

    def parse_input(self, row: Row) -> Example | None:
        return self.parse(row) if "text" in row.cells else read_question(row)

    def check_input(self, example: Example, tokenization: "Tokenization") -> None:
        tokenization.prompt_for(example)

    def encode_inputs(self, examples: list[Example], tokenization: "Tokenization") -> list[list[Encoded]]:
        return [[row] for row in tokenization.tokenize_prompts(examples)]

    def target(self, row: Encoded) -> list[int]:
        return [
            token if is_trained else NO_LABEL
            for token, is_trained in zip(row["input_ids"], row["trained"], strict=True)
        ]

    def loss(self, micro_batch: list[Encoded], backward: Backward | None) -> "Tensor":
        # Padding is on the right, where no real token looks, so no attention mask is needed.
        batch = self.padded([{"input_ids": row["input_ids"], "labels": self.target(row)} for row in micro_batch])
        return self.output_head.loss(batch["input_ids"], batch["labels"], self.checked_loss, backward)

    def predict(self, rows: list[Encoded], max_new_tokens: int | None = None) -> list[Prediction]:
        """Generates greedily. In a row with an answer, it starts where that answer does."""
        from htctune.models.generation import generate_causal

        prompts = [row["input_ids"][: row["trained"].index(True) if self.has_targets(row) else None] for row in rows]
        with self.autocast():
            return generate_causal(self.model, self.tokenizer, prompts, max_new_tokens)


def _all_trained(ids: list[int], text: str, tokenizer: Any) -> tuple[list[int], list[bool]]:
    """Marks a plain text as trained. It gets one start and one end token, also if it was written with them."""
    start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    if ids[:2] == [start, start]:
        ids = ids[1:]
    if not text.rstrip().endswith(tokenizer.eos_token):
        ids = ids if ids[-1:] == [end] else [*ids, end]
    elif ids.count(end) > text.count(tokenizer.eos_token) + (start == end):  # the tokenizer has added another
        ids = ids[:-1]
    return ids, [True] * len(ids)
