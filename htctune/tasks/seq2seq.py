"""--task seq2seq. A model with an encoder and a decoder reads one text and generates another."""

from typing import TYPE_CHECKING, Any

from htctune.data.columns import SIDE_COLUMNS, Layout
from htctune.data.examples import Example
from htctune.data.rows import Encoded, Row
from htctune.errors import UserError
from htctune.models.heads import Seq2SeqHead
from htctune.tasks.generating import GENERATING_SETTINGS, Generating
from htctune.trainer.task_loss import Backward, Prediction

if TYPE_CHECKING:
    from torch import Tensor

    from htctune.data.tokenization import Tokenization

PARTS_OF_A_PROMPT = [
    name for kind in ("system prompt", "history", "instruction", "input", "passage") for name in SIDE_COLUMNS[kind]
]


class Seq2Seq(Generating):
    """One text from another, with a model such as T5 or BART."""

    name = "seq2seq"
    default_model = "google-t5/t5-small"
    multilingual_model = "google/mt5-small"
    sample = "data/notices.csv"
    own_settings = (*GENERATING_SETTINGS, "max_target_length")
    column_advice = "Name yours with --prompt_column and --completion_column."
    head = Seq2SeqHead()

    def columns(self) -> list[Layout]:
        prompt, completion = self.settings.prompt_column, self.settings.completion_column
        usual = [("prompt", "completion"), ("source", "target")]
        pairs = dict.fromkeys((prompt or first, completion or second) for first, second in usual)
        return [{"prompt": first, "completion": second} for first, second in pairs]

    def parse(self, row: Row) -> Example | None:
        texts = _texts(row)
        prompt, answer = texts["prompt"], texts["completion"]
        # The answer is no part of `prompt()`, so all answers to one text stay on one side of a split.
        return Example(row.place, prompt, completion=answer) if prompt and answer else None

    def encode(self, examples: list[Example], tokenization: "Tokenization") -> list[Encoded]:
        tokenizer, limit = tokenization.tokenizer, tokenization.max_target_length
        prompts = tokenization.tokenize_within_limit([example.text for example in examples])
        answers = tokenizer(text_target=[example.completion for example in examples], verbose=False)["input_ids"]
        rows = []
        for example, prompt, ids in zip(examples, prompts, answers, strict=True):
            ids = ids if ids[-1:] == [tokenizer.eos_token_id] else [*ids, tokenizer.eos_token_id]
            if len(ids) > limit:  # it loses its end token too, or the model would learn to stop midway
                example.remarks.append(f"the answer is cut to {limit} tokens. See --max_target_length.")
            if tokenizer.unk_token_id in ids[:-1]:
                example.remarks.append(
                    "the answer has a character that is not in the model's vocabulary, so it cannot generate it."
                )
            elif "\n" in example.completion and "\n" not in tokenizer.decode(ids):
                example.remarks.append("the model's vocabulary has no line break, so it learns the answer as one line.")
            rows.append(prompt | {"answer_ids": ids[:limit]})
        return rows

    def row_types(self) -> dict[str, str]:
        return {"input_ids": "list of int32", "answer_ids": "list of int32"}

    def show(self, row: Encoded, tokenizer: Any) -> str:
        return f"{tokenizer.decode(row['input_ids'])!r}\nanswer: {tokenizer.decode(row['answer_ids'])!r}"

    def count_targets(self, rows: list[Encoded]) -> int:
        return sum(len(row["answer_ids"]) for row in rows)

    def has_targets(self, row: Encoded) -> bool:
        return row.get("answer_ids") is not None

    def input_columns(self) -> list[Layout]:
        settings = self.settings
        usual = ["prompt", "source", "text"] if settings.text_column == "text" else [settings.text_column]
        return [{"prompt": name} for name in ([settings.prompt_column] if settings.prompt_column else usual)]

    def parse_text(self, row: Row) -> Example:
        return Example(row.place, _texts(row)["prompt"])

    def target(self, row: Encoded) -> list[int]:
        return row["answer_ids"]

    def loss(self, micro_batch: list[Encoded], backward: Backward | None) -> "Tensor":
        inputs = self.padded([self.inputs(row) | {"labels": self.target(row)} for row in micro_batch])
        labels = inputs.pop("labels")
        inputs["decoder_input_ids"] = self.model.prepare_decoder_input_ids_from_labels(labels)
        return self.output_head.loss_on(inputs, labels, self.checked_loss, backward)

    def predict(self, rows: list[Encoded]) -> list[Prediction]:
        from htctune.models.generation import generate_seq2seq

        with self.autocast():
            return generate_seq2seq(self.model, self.tokenizer, self.on_device([self.inputs(row) for row in rows]))


def _texts(row: Row) -> dict[str, str]:
    """Reads the prompt and the completion, and refuses columns that the model would not see."""
    if column := row.find(*PARTS_OF_A_PROMPT, *SIDE_COLUMNS["media"]):
        raise UserError(
            f"{row.place_of(column)}: the model reads only {row.columns['prompt']!r}, and would learn to "
            "answer without this. Join the two in one column, or rename this one if it is not needed."
        )
    for role, name in row.columns.items():
        if isinstance(row.cells[role], list):
            raise UserError(
                f"{row.place_of(name)}: expected a text, but found a list. Give each answer a row of its own. "
                "For the turns of a chat, give --task causal."
            )
    return {role: row.text(role).strip() for role in row.cells}
