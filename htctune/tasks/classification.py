"""One label for each text, or pair of texts."""

from collections import Counter
from typing import Any, ClassVar

from htctune.data.columns import Layout
from htctune.data.examples import Example, text_to_judge
from htctune.data.labels import label_of
from htctune.data.rows import Encoded, Row
from htctune.errors import UserError
from htctune.scores.classes import OneLabel
from htctune.settings import Settings
from htctune.tasks.task import Task, Tensor, column, example_input, head_of, named_outputs, texts_layout


class Classification(Task):
    summary = "One label for each text, or pair of texts."
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    sample = "data/sample.csv"
    own_settings = ("text_pair_column", "label_smoothing_factor", "class_weights")
    column_advice = (
        "Name yours with --text_column and --label_column. Use --task multi_label for a column of 0 and 1 for each "
        "label, and --task causal or --task seq2seq for a model that writes."
    )
    has_classes = True

    model_class = "AutoModelForSequenceClassification"
    lora_type = "SEQ_CLS"
    always_merges = True  # an adapter has no place for the labels' names
    runs_flat = True
    higher_is_better: ClassVar = {"loss": False, "accuracy": True, "macro_f1": True}
    main_metric = "accuracy"
    scoring = OneLabel
    answer_types: ClassVar = {"prediction": "string", "score": "double"}

    @staticmethod
    def layouts(settings: Settings) -> list[Layout]:
        return [texts_layout(settings) | {"label": settings.label_column}]

    @staticmethod
    def example(row: Row, encoding: str) -> Example | None:
        example = text_to_judge(row, encoding)
        example.label = label_of(row, encoding)
        return example if example.text.strip() and example.label else None

    @staticmethod
    def encode(examples: list[Example], encoder: Any) -> list[tuple[Encoded, bool]]:
        encodings = zip(examples, encoder.tokenize_texts(examples), strict=True)
        return [(row | {"label": example.label}, is_truncated) for example, (row, is_truncated) in encodings]

    @staticmethod
    def show(row: Encoded, tokenizer: Any) -> str:
        return f"{tokenizer.decode(row['input_ids'])!r}\nlabel: {row['label']!r}"

    @staticmethod
    def was_learnt_by(config: dict[str, Any]) -> bool:
        outputs, problem = head_of(config)
        return outputs > 1 and problem in (None, "single_label_classification")

    @staticmethod
    def model_options(labels: list[str]) -> dict[str, Any]:
        return named_outputs(labels) | {"problem_type": "single_label_classification"}

    @classmethod
    def usage(cls, tokenizer: Any) -> str:
        return (
            "from transformers import pipeline\n\n"
            'classify = pipeline("text-classification", model=folder)\n'
            f"print(classify({example_input(tokenizer)}, truncation=True))"
        )

    @classmethod
    def watched_metric(cls) -> str:
        """Early stopping has a finer measure in the loss, and runs that have begun rely on it."""
        return "loss"

    def fit(self, rows: Any, balances_classes: bool) -> None:
        if balances_classes:
            self.balance(Counter(column(rows, "label")))

    def weight_of(self, rows: list[Encoded]) -> float:
        return len(rows) if self.class_weights is None else sum(self.weights[row["label"]] for row in rows)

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
