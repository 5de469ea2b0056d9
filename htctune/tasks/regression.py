"""A number for each text, or pair of texts, on any scale."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from htctune.data.columns import Layout
from htctune.data.examples import Example, column_place, text_of, text_to_judge
from htctune.data.labels import MISSING, NUMBER
from htctune.data.model_facts import has_model
from htctune.data.rows import Encoded, Row
from htctune.errors import UserError
from htctune.scores.numbers import Numbers, errors_and_correlations, outliers
from htctune.settings import Settings
from htctune.tasks.task import Task, Tensor, column, example_input, head_of, named_outputs, texts_layout

LARGEST = 1e18  # its square still fits fp32
# How many standard deviations the mean may lie from 0: fp32 has seven digits, and a decoder's head has no bias.
MAX_OFFSET, MAX_DECODER_OFFSET = 1e5, 10
SLOW_DECODER_OFFSET = 3
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # or a fraction


class Regression(Task):
    summary = "A number for each text."
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    sample = "data/minutes.csv"
    own_settings = ("text_pair_column",)
    column_advice = "Name yours with --text_column and --label_column."

    model_class = "AutoModelForSequenceClassification"
    lora_type = "SEQ_CLS"
    always_merges = True
    packs_rows = runs_flat = True
    merged_dtype = "float32"  # bf16 cannot tell 2001 from 2003
    higher_is_better: ClassVar = {"loss": False, "mse": False, "mae": False, "pearson": True, "spearman": True}
    main_metric = "mse"
    metric_modules = ("sklearn", "scipy")
    scoring = Numbers
    answer_types: ClassVar = {"prediction": "double"}

    @staticmethod
    def layouts(settings: Settings) -> list[Layout]:
        return [texts_layout(settings) | {"label": settings.label_column}]

    @staticmethod
    def example(row: Row, encoding: str) -> Example | None:
        example = text_to_judge(row, encoding)
        example.label = _number_of(row, encoding)
        return example if example.text.strip() and example.label else None

    @staticmethod
    def encode(examples: list[Example], encoder: Any) -> list[tuple[Encoded, bool]]:
        encodings = zip(examples, encoder.tokenize_texts(examples), strict=True)
        return [(row | {"label": example.label}, is_truncated) for example, (row, is_truncated) in encodings]

    @staticmethod
    def check_rows(rows: Any, config: Any) -> list[str]:
        numbers = _unambiguous(column(rows, "label"))
        if numbers.min() == numbers.max():
            raise UserError(f"Every training row has the number {numbers[0]:g}. Is --label_column the right column?")
        is_decoder = has_model("AutoModelForCausalLM", config) and not has_model("AutoModelForMaskedLM", config)
        offset = abs(numbers.mean()) / numbers.std()
        if offset > (MAX_DECODER_OFFSET if is_decoder else MAX_OFFSET):
            other_model = ", or choose an encoder, such as BERT" if offset <= MAX_OFFSET else ""
            raise UserError(
                f"The numbers lie too close to {numbers.mean():.7g} for this model to tell them apart. "
                f"Subtract that from each{other_model}."
            )
        remarks = outliers(numbers)
        if is_decoder and offset > SLOW_DECODER_OFFSET:
            remarks.append(
                f"A decoder's head has no constant term, and is slow to learn numbers around {numbers.mean():.4g}. "
                "Subtract that from each, or choose an encoder, such as BERT."
            )
        return remarks

    @staticmethod
    def check_labels(labels: Iterable[str], role: str) -> list[str]:
        return outliers(_unambiguous(labels), f"{role} numbers")

    @staticmethod
    def show(row: Encoded, tokenizer: Any) -> str:
        return f"{tokenizer.decode(row['input_ids'])!r}\nnumber: {row['label']}"

    @staticmethod
    def truth(example: Example) -> float:
        return float(str(example.label))

    @staticmethod
    def was_learnt_by(config: dict[str, Any]) -> bool:
        return head_of(config)[0] == 1

    @staticmethod
    def model_options(labels: list[str]) -> dict[str, Any]:
        return named_outputs(["number"]) | {"problem_type": "regression"}

    @classmethod
    def usage(cls, tokenizer: Any) -> str:
        return (
            "from transformers import pipeline\n\n"
            'rate = pipeline("text-classification", model=folder)\n'
            f'print(rate([{example_input(tokenizer)}], truncation=True)[0]["score"])  # in the units of your data'
        )

    def __init__(self, *args: Any) -> None:
        from htctune.worker.units import Units

        super().__init__(*args)
        self.units = getattr(self.model, "units", Units())

    def fit(self, rows: Any, balances_classes: bool) -> None:
        from htctune.worker.units import answer_in

        numbers = np.fromiter(map(float, column(rows, "label")), float)
        self.units = answer_in(self.model, float(numbers.mean()), float(numbers.std()) or 1.0)

    def labels(self, row: Encoded) -> Any:
        return float(row["label"])

    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """In standard deviations, so that one learning rate suits any scale."""
        return ((logits[:, 0].float() - labels) / self.units.step).square().sum()

    def outcomes_of(self, micro_batch: list[Encoded], logits: Tensor) -> list[Any]:
        return list(zip(map(self.labels, micro_batch), logits[:, 0].tolist(), strict=True))

    def metrics(self, loss: float) -> dict[str, float]:
        return {"loss": loss} | errors_and_correlations(*np.array(self.outcomes).T)

    def predict(self, rows: list[Encoded], tokenizer: Any) -> list[dict[str, Any]]:
        return [{"prediction": number} for number in self.logits(rows)[:, 0].tolist()]


def _unambiguous(labels: Iterable[str]) -> np.ndarray:
    """Their numbers, unless the points may mark thousands, as in 950 beside 1.200."""
    cells = Counter(labels)
    with_point = {cell for cell in cells if "." in cell}
    has_hundreds = any(100 <= abs(float(cell)) < 1000 for cell in cells.keys() - with_point)
    if with_point and has_hundreds and all(map(THOUSANDS.fullmatch, with_point)):
        raise UserError(
            f"{min(with_point)!r} stands beside whole numbers in the hundreds, so it may be thousands or a fraction. "
            "Remove the points, or write a fraction with a fourth digit."
        )
    return np.fromiter(map(float, cells.elements()), float)


def _number_of(row: Row, encoding: str) -> str | None:
    """In the form that `float` reads."""
    place = column_place(row, row.columns["label"])
    if isinstance(row.cells["label"], list):
        raise UserError(
            f"{place}: expected one number, but found a list. For lists of labels, give --task multi_label."
        )
    text = text_of(row, "label", encoding).strip().replace("\N{MINUS SIGN}", "-")
    if not text or text.casefold() in MISSING:
        return None
    if not NUMBER.fullmatch(text) or abs(float(text.replace(",", "."))) > LARGEST:
        raise UserError(
            f"{place}: {text[:40]!r} is not a plain number of up to 18 digits. Remove units and thousands separators. "
            "For labels, give --task classification, or --task multi_label if a text can have several."
        )
    if "," in text and THOUSANDS.fullmatch(text):
        raise UserError(f"{place}: {text!r} may be thousands or a fraction. Remove the comma, or make it a point.")
    if "," in text:
        row.remarks.append("a comma is read as a decimal point. If it parts two labels, give --task multi_label.")
    return text.replace(",", ".")
