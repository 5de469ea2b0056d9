"""--task regression. The numbers can be on any scale."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from htctune.data.examples import Example
from htctune.data.labels.collecting import NUMBER
from htctune.data.labels.missing import MARK
from htctune.data.rows import Encoded, Row
from htctune.errors import UserError
from htctune.models.facts import has_model
from htctune.models.heads import NumberHead
from htctune.tasks.metrics.numbers import Numbers
from htctune.tasks.task import Task, column
from htctune.trainer.task_loss import Prediction

if TYPE_CHECKING:
    from torch import Tensor

LARGEST = 1e18  # its square still fits fp32
# How many standard deviations the mean may lie from 0: fp32 has seven digits, and a decoder's head has no bias.
MAX_OFFSET, MAX_DECODER_OFFSET = 1e5, 10
SLOW_DECODER_OFFSET = 3
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # or a fraction


class Regression(Task):
    """A number for each text."""

    name = "regression"
    sample = "data/minutes.csv"
    head = NumberHead()
    metrics = Numbers
    packs_rows = runs_flat = True

    spread = 1.0  # the standard deviation of the training labels

    def parse_label(self, row: Row) -> str | None:
        """Keeps the number as text, so that `check_rows` can see how it was typed."""
        return _number_of(row)

    def check_rows(self, rows: Any, config: Any) -> list[str]:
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
        remarks = []
        if is_decoder and offset > SLOW_DECODER_OFFSET:
            remarks.append(
                f"A decoder's head has no constant term, and is slow to learn numbers around {numbers.mean():.4g}. "
                "Subtract that from each, or choose an encoder, such as BERT."
            )
        return remarks

    def check_labels(self, labels: Iterable[str]) -> None:
        _unambiguous(labels)

    def show(self, row: Encoded, tokenizer: Any) -> str:
        return f"{tokenizer.decode(row['input_ids'])!r}\nnumber: {row['label']}"

    def true_label(self, example: Example) -> float:
        return float(example.label)

    def label_in(self, row: Encoded) -> float:
        return float(row["label"])

    def fit(self, rows: Any) -> None:
        from htctune.models.units import scale_output

        numbers = np.fromiter(map(float, column(rows, "label")), float)
        self.spread = scale_output(self.model, float(numbers.mean()), float(numbers.std()) or 1.0).step

    def target(self, row: Encoded) -> float:
        return float(row["label"])

    def summed_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Sums the squared errors in standard deviations, so that one learning rate suits any scale."""
        return ((logits[:, 0].float() - targets) / self.spread).square().sum()

    def decode(self, logits: "Tensor", rows: list[Encoded]) -> list[Prediction]:
        return [{"prediction": number} for number in logits[:, 0].tolist()]

    def prediction_types(self) -> dict[str, str]:
        return {"prediction": "double"}


def _unambiguous(labels: Iterable[str]) -> np.ndarray:
    """Converts the labels, unless the points may mark thousands, as in 950 beside 1.200."""
    cells = Counter(labels)
    with_point = {cell for cell in cells if "." in cell}
    has_hundreds = any(100 <= abs(float(cell)) < 1000 for cell in cells.keys() - with_point)
    if with_point and has_hundreds and all(map(THOUSANDS.fullmatch, with_point)):
        raise UserError(
            f"{min(with_point)!r} stands beside whole numbers in the hundreds, so it may be thousands or a fraction. "
            "Remove the points, or write a fraction with a fourth digit."
        )
    return np.fromiter(map(float, cells.elements()), float)


def _number_of(row: Row) -> str | None:
    """Checks the label, and returns it in the form that `float` reads."""
    place = row.place_of(row.columns["label"])
    if isinstance(row.cells["label"], list):
        raise UserError(
            f"{place}: expected one number, but found a list. For lists of labels, give --task multi_label."
        )
    text = row.text("label").strip().replace("\N{MINUS SIGN}", "-")
    if not text or MARK.fullmatch(text) or text.casefold() == "none":  # no number can be meant
        return None
    if not NUMBER.fullmatch(text) or abs(float(text.replace(",", "."))) > LARGEST:
        raise UserError(
            f"{place}: {text[:40]!r} is not a plain number of up to 18 digits. Remove units and thousands separators. "
            "If the row is not labelled, list that in --missing_values. "
            "For labels, give --task classification, or --task multi_label if a text can have several."
        )
    if "," in text and THOUSANDS.fullmatch(text):
        raise UserError(f"{place}: {text!r} may be thousands or a fraction. Remove the comma, or make it a point.")
    return text.replace(",", ".")
