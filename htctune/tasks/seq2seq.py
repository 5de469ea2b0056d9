"""A model with an encoder and a decoder, such as T5 or BART, that reads one text and writes another."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from htctune.data.columns import SIDE_COLUMNS, Layout
from htctune.data.conversations import PREFERENCES, has_preferences
from htctune.data.examples import Example, column_place, text_of, within_limit
from htctune.data.model_facts import longest_answer
from htctune.data.rows import Encoded, Row
from htctune.errors import UserError
from htctune.scores.scoring import Answer
from htctune.scores.texts import Texts
from htctune.settings import Settings
from htctune.tasks.task import WRITING_SETTINGS, Backward, Task, Tensor, is_built_for

PARTS_OF_A_PROMPT = [
    name for kind in ("system prompt", "history", "instruction", "input", "passage") for name in SIDE_COLUMNS[kind]
]


class Seq2Seq(Task):
    summary = "One text from another, with a model such as T5 or BART."
    default_model = "google-t5/t5-small"
    sample = "data/notices.csv"
    own_settings = (*WRITING_SETTINGS, "max_target_length")
    column_advice = "Name yours with --prompt_column and --completion_column."
    encoded_types: ClassVar = {"input_ids": "list of int32", "answer_ids": "list of int32"}

    model_class = "AutoModelForSeq2SeqLM"
    lora_type = "SEQ_2_SEQ_LM"
    always_merges = True  # an adapter has no place for the answers' length limit
    writes_text = True
    higher_is_better: ClassVar = {"loss": False, "perplexity": False}
    scoring = Texts

    @staticmethod
    def layouts(settings: Settings) -> list[Layout]:
        prompt, completion = settings.prompt_column, settings.completion_column
        usual = [("prompt", "completion"), ("source", "target")]
        pairs = dict.fromkeys((prompt or first, completion or second) for first, second in usual)
        return [{"prompt": first, "completion": second} for first, second in pairs]

    @classmethod
    def advice_for(cls, columns: Sequence[str]) -> str:
        return PREFERENCES if has_preferences(columns) else super().advice_for(columns)

    @staticmethod
    def example(row: Row, encoding: str) -> Example | None:
        texts = _texts(row, encoding)
        prompt, answer = texts["prompt"], texts["completion"]
        # The answer is no part of `question()`, so all answers to one text stay on one side of a split.
        return within_limit(Example(row.place, prompt, answer=answer)) if prompt and answer else None

    @staticmethod
    def set_up_tokenizer(tokenizer: Any, model_name: str) -> None:
        if hasattr(tokenizer, "src_lang"):
            raise UserError(
                f"{model_name} has to be told its languages, which the kit cannot do. Choose mT5 or the like."
            )
        if tokenizer.eos_token is None:
            raise UserError(f"{model_name} has no end token, so its answers could not stop. Choose another.")

    @staticmethod
    def encode(examples: list[Example], encoder: Any) -> list[tuple[Encoded, bool]]:
        tokenizer, limit = encoder.tokenizer, encoder.max_target_length
        prompts = encoder.tokenize_within_limit([example.text for example in examples])
        answers = tokenizer(text_target=[example.answer for example in examples], verbose=False)["input_ids"]
        rows = []
        for example, (prompt, is_truncated), ids in zip(examples, prompts, answers, strict=True):
            ids = ids if ids[-1:] == [tokenizer.eos_token_id] else [*ids, tokenizer.eos_token_id]
            if len(ids) > limit:  # it loses its end token too, or the model would learn to stop midway
                example.remarks.append(f"the answer is cut to {limit} tokens. See --max_target_length.")
            if tokenizer.unk_token_id in ids[:-1]:
                example.remarks.append(
                    "the answer has a character that is not in the model's vocabulary, so it cannot write it."
                )
            elif "\n" in example.answer and "\n" not in tokenizer.decode(ids):
                example.remarks.append("the model's vocabulary has no line break, so it learns the answer as one line.")
            rows.append(({"input_ids": prompt["input_ids"], "answer_ids": ids[:limit]}, is_truncated))
        return rows

    @staticmethod
    def show(row: Encoded, tokenizer: Any) -> str:
        return f"{tokenizer.decode(row['input_ids'])!r}\nanswer: {tokenizer.decode(row['answer_ids'])!r}"

    @staticmethod
    def targets(rows: list[Encoded]) -> int:
        return sum(len(row["answer_ids"]) for row in rows)

    @staticmethod
    def has_targets(row: Encoded) -> bool:
        return row.get("answer_ids") is not None

    @classmethod
    def question_layouts(cls, settings: Settings) -> list[Layout]:
        usual = ["prompt", "source", "text"] if settings.text_column == "text" else [settings.text_column]
        return [{"prompt": name} for name in ([settings.prompt_column] if settings.prompt_column else usual)]

    @staticmethod
    def unanswered(row: Row, encoding: str) -> Example:
        return within_limit(Example(row.place, _texts(row, encoding)["prompt"]))

    @staticmethod
    def truth(example: Example) -> str:
        return example.answer

    @staticmethod
    def was_learnt_by(config: dict[str, Any]) -> bool:
        return is_built_for(config, "ForConditionalGeneration", "MTModel") and bool(config.get("is_encoder_decoder"))

    @classmethod
    def why_unfit(cls, config: Any) -> str | None:
        if not config.is_encoder_decoder:
            return "it does not have both an encoder and a decoder. A decoder alone is for --task causal"
        return super().why_unfit(config)

    @classmethod
    def usage(cls, tokenizer: Any) -> str:
        return (
            "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer\n\n"
            "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
            "model = AutoModelForSeq2SeqLM.from_pretrained(folder)\n"
            'answer = model.generate(**tokenizer("Your text", truncation=True, return_tensors="pt"))\n'
            "print(tokenizer.decode(answer[0], skip_special_tokens=True))"
        )

    @staticmethod
    def set_up_model(model: Any, tokenizer: Any, settings: Settings) -> None:
        """The base's limits were for its own answers. A summarizer, for one, is not allowed to be brief."""
        generation = model.generation_config
        generation.max_length = longest_answer(settings, model.config, tokenizer) + 1  # with the decoder's start
        generation.max_new_tokens = generation.min_length = generation.min_new_tokens = None
        generation.no_repeat_ngram_size = generation.encoder_no_repeat_ngram_size = None

    def __init__(self, *args: Any) -> None:
        from htctune.worker.output_head import OutputHead

        super().__init__(*args)
        self.output_head = OutputHead(self.model, self.autocast)

    def labels(self, row: Encoded) -> Any:
        return row["answer_ids"]

    def loss(self, micro_batch: list[Encoded], backward: Backward | None = None) -> Tensor:
        inputs = self._on_the_host([self.inputs(row) | {"labels": self.labels(row)} for row in micro_batch])
        labels = inputs.pop("labels")
        inputs["decoder_input_ids"] = self.model.prepare_decoder_input_ids_from_labels(labels)
        return self.output_head.loss_on(inputs, labels, self.summed_loss, backward)

    def metrics(self, loss: float) -> dict[str, float]:
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def predict(self, rows: list[Encoded], tokenizer: Any) -> list[Answer]:
        from htctune.worker.generation import answer_greedily

        with self.autocast():
            return answer_greedily(self.model, tokenizer, self._as_tensors([self.inputs(row) for row in rows]))


def _texts(row: Row, encoding: str) -> dict[str, str]:
    """By role."""
    if column := row.find(*PARTS_OF_A_PROMPT, *SIDE_COLUMNS["media"]):
        raise UserError(
            f"{column_place(row, column)}: the model reads only {row.columns['prompt']!r}, and would learn to "
            "answer without this. Join the two in one column, or rename this one if it is not needed."
        )
    for role, name in row.columns.items():
        if isinstance(row.cells[role], list):
            raise UserError(
                f"{column_place(row, name)}: expected a text, but found a list. Give each answer a row of its own. "
                "For the turns of a chat, give --task causal."
            )
    return {role: text_of(row, role, encoding).strip() for role in row.cells}
