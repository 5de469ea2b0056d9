"""One label for each text, or pair of texts."""

from typing import Any, ClassVar

from htctune.data.columns import SIDE_COLUMNS, Layout
from htctune.data.examples import Example, text_of, within_limit
from htctune.data.labels import label_of
from htctune.data.rows import Encoded, Row
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.tasks.task import Task, Tensor

SECOND_TEXTS = ("context", "passage", "question", "premise", "hypothesis", "sentence1", "sentence2", "text_pair")


class Classification(Task):
    summary = "One label for each text, or pair of texts."
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    sample = "data/sample.csv"
    own_settings = ("text_pair_column", "label_smoothing_factor")
    column_advice = "Name yours with --text_column and --label_column, or use --task causal for a language model."
    has_classes = True

    model_class = "AutoModelForSequenceClassification"
    lora_type = "SEQ_CLS"
    always_merges = True  # an adapter has no place for the labels' names
    higher_is_better: ClassVar = {"loss": False, "accuracy": True, "macro_f1": True}

    @staticmethod
    def layouts(settings: Settings) -> list[Layout]:
        pair = {"pair": settings.text_pair_column} if settings.text_pair_column else {}
        return [{"text": settings.text_column, "label": settings.label_column} | pair]

    @staticmethod
    def example(row: Row, encoding: str) -> Example | None:
        text = text_of(row, "text", encoding)
        pair = text_of(row, "pair", encoding) if "pair" in row.cells else None
        label = label_of(row, encoding)
        if pair is None and (column := row.find(*SECOND_TEXTS)):
            row.remarks.append(
                f"the model does not see {column!r}. If the label depends on it, give --text_pair_column."
            )
        if column := row.find(*SIDE_COLUMNS["media"]):
            row.remarks.append(f"the model does not see the image, sound or video in {column!r}, only the text.")
        example = within_limit(Example(row.place, text, pair, label))
        return example if text.strip() and label else None

    @staticmethod
    def encode(examples: list[Example], encoder: Any) -> list[tuple[Encoded, bool]]:
        texts = [example.text if example.pair is None else (example.text, example.pair) for example in examples]
        rows = []
        for example, (tokens, is_truncated) in zip(examples, encoder.tokenize_within_limit(texts), strict=True):
            types = None if example.pair is None else tokens.get("token_type_ids")
            row = {"input_ids": tokens["input_ids"], "token_type_ids": types, "label": example.label}
            rows.append((row, is_truncated))
        return rows

    @staticmethod
    def show(row: Encoded, tokenizer: Any) -> str:
        return f"{tokenizer.decode(row['input_ids'])!r}\nlabel: {row['label']!r}"

    @staticmethod
    def model_options(labels: list[str]) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
            "problem_type": "single_label_classification",
        }

    @classmethod
    def usage(cls, tokenizer: Any) -> str:
        return (
            "from transformers import pipeline\n\n"
            'classify = pipeline("text-classification", model=folder)\n'
            'print(classify("Your text", truncation=True))  # for pairs: {"text": ..., "text_pair": ...}'
        )

    def labels(self, row: Encoded) -> Any:
        if row["label"] not in self.model.config.label2id:
            raise UserError(f"The label {row['label']!r} is not among those that the model was trained on.")
        return self.model.config.label2id[row["label"]]

    def start_evaluation(self) -> None:
        """For each label: how often it is the truth, the guess, and both."""
        self.tally = self.zeros(3, self.model.config.num_labels).long()

    def count(self, logits: Tensor, labels: Tensor) -> None:
        guesses = logits.argmax(-1)
        for counts, found in zip(self.tally, (labels, guesses, labels[labels == guesses]), strict=True):
            counts += found.bincount(minlength=len(counts))

    def metrics(self, loss: float) -> dict[str, float]:
        true, guessed, both = self.tally.cpu().double()
        f1 = (2 * both / (true + guessed))[true + guessed > 0]
        return {"loss": loss, "accuracy": (both.sum() / true.sum()).item(), "macro_f1": f1.mean().item()}

    def predict(self, rows: list[Encoded], tokenizer: Any) -> list[dict[str, Any]]:
        scores, guesses = self.logits(rows).float().softmax(-1).max(-1)
        names = [self.model.config.id2label[guess] for guess in guesses.tolist()]
        return [{"prediction": name, "score": score} for name, score in zip(names, scores.tolist(), strict=True)]
