"""A language model that learns the answers of a chat, or all of a plain text."""

import math
from typing import Any, ClassVar

from htctune.data.columns import Layout
from htctune.data.examples import Example, Message, is_answer, messages_of, text_of, within_limit
from htctune.data.rows import Encoded, Row
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.tasks.task import Backward, Task, Tensor


class Causal(Task):
    summary = "A language model: the answers of a chat, or plain text."
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sample = "data/chat.jsonl"
    own_settings = ("prompt_column", "completion_column", "label_smoothing_factor")
    column_advice = "Name yours with --prompt_column and --completion_column, or with --text_column."

    model_class = "AutoModelForCausalLM"
    lora_type = "CAUSAL_LM"
    model_takes_target_count = True
    higher_is_better: ClassVar = {"loss": False, "perplexity": False}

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
        return [*chats, alpaca | {"context": "input"}, alpaca, exchange, text]

    @staticmethod
    def example(row: Row, encoding: str) -> Example | None:
        if "text" in row.cells:
            example = within_limit(Example(row.place, text_of(row, "text", encoding)))
            return example if example.text.strip() else None
        messages = messages_of(row, "messages", encoding) if "messages" in row.cells else _exchange(row, encoding)
        example = within_limit(Example(row.place, messages=messages))
        return example if any(map(is_answer, messages)) else None

    @staticmethod
    def set_up_tokenizer(tokenizer: Any, model_name: str) -> None:
        if tokenizer.eos_token is None:
            raise UserError(f"{model_name} has no end token, so it is no language model. Choose another.")

    @staticmethod
    def encode(examples: list[Example], encoder: Any) -> list[tuple[Encoded, bool]]:
        chats = iter(encoder.tokenize_chats([example for example in examples if example.messages]))
        texts = iter(encoder.tokenize([example.text for example in examples if not example.messages]))
        end, limit = encoder.tokenizer.eos_token_id, encoder.max_length
        rows = []
        for example in examples:
            ids, trained = next(chats) if example.messages else _all_trained(next(texts)["input_ids"], end)
            trained[0] = False  # nothing comes before the first token to predict it from
            rows.append(({"input_ids": ids[:limit], "trained": trained[:limit]}, len(ids) > limit))
        return rows

    @staticmethod
    def show(row: Encoded, tokenizer: Any) -> str:
        answer = [token for token, is_trained in zip(row["input_ids"], row["trained"], strict=True) if is_trained]
        return f"{tokenizer.decode(row['input_ids'])!r}\ntrained on: {tokenizer.decode(answer)!r}"

    @staticmethod
    def targets(rows: list[Encoded]) -> int:
        return sum(sum(row["trained"]) for row in rows)

    @staticmethod
    def has_targets(row: Encoded) -> bool:
        return row.get("trained") is not None

    @staticmethod
    def set_up_model(model: Any, tokenizer: Any) -> None:
        """Its padding token stays as its makers set it."""

    def __init__(self, *args: Any) -> None:
        from htctune.worker.output_head import OutputHead

        super().__init__(*args)
        self.output_head = OutputHead(self.model, self.autocast)

    def labels(self, row: Encoded) -> Any:
        return [
            token if is_trained else -100 for token, is_trained in zip(row["input_ids"], row["trained"], strict=True)
        ]

    def loss(self, micro_batch: list[Encoded], backward: Backward | None = None) -> Tensor:
        def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
            if not backward:
                self.count(logits, labels)
            return self.summed_loss(logits, labels)

        # Padding is on the right, where no real token looks, so no attention mask is needed.
        batch = self._as_tensors([{"input_ids": row["input_ids"], "labels": self.labels(row)} for row in micro_batch])
        return self.output_head.loss(batch["input_ids"], batch["labels"], loss_of, backward)

    def metrics(self, loss: float) -> dict[str, float]:
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def predict(self, rows: list[Encoded], tokenizer: Any, max_new_tokens: int = 256) -> list[dict[str, Any]]:
        """Greedily, what follows the tokens before the row's first trained one."""
        answers = []
        for row in rows:
            length = row["trained"].index(True) if self.has_targets(row) else len(row["input_ids"])
            prompt = self._as_tensors([{"input_ids": row["input_ids"][:length]}])
            with self.autocast():
                ids = self.model.generate(**prompt, max_new_tokens=max_new_tokens, do_sample=False, use_cache=True)
            answers.append({"prediction": tokenizer.decode(ids[0, length:], skip_special_tokens=True)})
        return answers


def _exchange(row: Row, encoding: str) -> list[Message]:
    """The conversation that a prompt and a completion make. Either may be a text, or a list of turns."""

    def turns(role: str, speaker: str) -> list[Message]:
        if isinstance(row.cells[role], list):
            return messages_of(row, role, encoding)
        return [{"role": speaker, "content": text_of(row, role, encoding)}]

    prompt = turns("prompt", "user")
    context = text_of(row, "context", encoding) if "context" in row.cells else ""
    if prompt and context.strip():
        prompt[-1]["content"] += "\n\n" + context
    return [message | {"prompt": "yes"} for message in prompt] + turns("completion", "assistant")


def _all_trained(ids: list[int], end_token: int) -> tuple[list[int], list[bool]]:
    if ids[-1:] != [end_token]:
        ids = [*ids, end_token]
    return ids, [True] * len(ids)
