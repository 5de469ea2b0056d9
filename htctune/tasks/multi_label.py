"""--task multi_label. The model decides on each label separately."""

import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from htctune.data.columns import MARK, Layout
from htctune.data.examples import Example
from htctune.data.formats.list_cells import list_in
from htctune.data.labels.label_sets import Topics
from htctune.data.rows import Encoded, Row, cell_text
from htctune.errors import UserError
from htctune.models.heads import THRESHOLD, LabelSetHead
from htctune.settings.declarations import SEPARATORS
from htctune.tasks.metrics.classes import LabelSets
from htctune.tasks.task import Task, column
from htctune.trainer.task_loss import Prediction, Scored

if TYPE_CHECKING:
    from torch import Tensor

    from htctune.data.tokenization import Tokenization

MARKS = dict.fromkeys(["1", "1.", "1.0", "true", "yes"], True)
MARKS |= dict.fromkeys(["0", "0.", "0.0", "false", "no", ""], False)


class MultiLabel(Task):
    """Any number of labels for each text."""

    name = "multi_label"
    sample = "data/requests.csv"
    own_settings = (*Task.own_settings, "label_columns", "label_separator", "class_weights", "fit_head", "all_scores")
    column_advice = "Name yours with --text_column and --label_column, or columns of 0 and 1 with --label_columns."
    label_collector = Topics
    head = LabelSetHead()
    metrics = LabelSets
    packs_rows = runs_flat = True

    usual_labels: tuple[str, ...] = ()  # those that most training rows have

    def columns(self) -> list[Layout]:
        settings, texts = self.settings, self.text_columns()
        if settings.label_columns:
            return [texts | {MARK + name: name for name in settings.label_columns}]
        names = ["label", "labels"] if settings.label_column == "label" else [settings.label_column]
        return [texts | {"label": name} for name in names]

    def parse(self, row: Row) -> Example | None:
        example = self.parse_text(row)
        example.labels = _listed(row, self.settings.label_separator) if "label" in row.cells else _marked(row)
        return example if example.text.strip() and not any(map(self.is_missing, example.labels)) else None

    def encode(self, examples: list[Example], tokenization: "Tokenization") -> list[Encoded]:
        rows = zip(examples, tokenization.tokenize_texts(examples), strict=True)
        return [row | {"classes": sorted(set(example.labels))} for example, row in rows]

    def row_types(self) -> dict[str, str]:
        return {"input_ids": "list of int32", "token_type_ids": "list of int8", "classes": "list of string"}

    def has_targets(self, row: Encoded) -> bool:
        return row.get("classes") is not None

    def show(self, row: Encoded, tokenizer: Any) -> str:
        return f"{tokenizer.decode(row['input_ids'])!r}\nlabels: {row['classes']!r}"

    def true_label(self, example: Example) -> list[str]:
        if not example.labels:
            example.remarks.append("the row has no label. Unless the whole column is empty, that means none applies.")
        return sorted(set(example.labels))

    def label_in(self, row: Encoded) -> list[str]:
        return row["classes"]

    def fit(self, rows: Any) -> None:
        from htctune.models.pretrained import start_new_head_at

        counts = Counter(name for names in column(rows, "classes") for name in names)
        with_label = self.tensor([counts[name] for name in self.model.config.id2label.values()])
        odds = with_label.clamp(min=1) / (len(rows) - with_label).clamp(min=1)
        self.usual_labels = tuple(name for name, count in counts.items() if count > len(rows) / 2)
        if self.settings.class_weights == "balanced":  # the rows that have a label weigh as much as those that lack it
            self.class_weights = 1 / odds
        else:
            start_new_head_at(odds.log(), self.model)

    def target(self, row: Encoded) -> list[float]:
        return [float(name in row["classes"]) for name in self.model.config.id2label.values()]

    def summed_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        weights = self.class_weights if self.model.training else None
        losses = binary_cross_entropy_with_logits(logits.float(), targets, pos_weight=weights, reduction="none")
        return losses.mean(-1).sum()

    def head_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, targets.to(logits), reduction="sum")

    def decode(self, logits: "Tensor", rows: list[Encoded]) -> list[Prediction]:
        names, probabilities = self.model.config.id2label, logits.float().sigmoid()
        found = [
            {names[index]: score for index, score in enumerate(scores) if score > THRESHOLD}
            for scores in probabilities.tolist()
        ]
        predictions = [{"prediction": list(scores), "score": list(scores.values())} for scores in found]
        return self.with_all_scores(predictions, probabilities)

    def prediction_types(self) -> dict[str, str]:
        each_label = dict.fromkeys(self.score_columns(), "double")
        return {"prediction": "list of string", "score": "list of double"} | each_label

    def scores_of_guessing(self, scored: Scored) -> dict[str, float]:
        return self.scores([(label, {"prediction": self.usual_labels}) for label, _ in scored])


def _listed(row: Row, separator: str | None) -> list[str]:
    cell, place = row.cells["label"], row.place_of(row.columns["label"])
    items = list_in(cell, place)
    if items is None and separator is not None:
        text = cell_text(cell, place)
        items = text.split(SEPARATORS.get(separator, separator)) if separator else [text]
    elif items is None:
        text = cell_text(cell, place)
        if len(set(text) & set(",;|")) > 1:
            raise UserError(f"{place}: {text[:60]!r} has two kinds of separator. Name one in --label_separator.")
        items = re.split("[,;|\n]", text)
        if any(max(map(item.rfind, "([{")) > max(map(item.rfind, ")]}")) for item in items[:-1]):
            raise UserError(f"{place}: {text[:60]!r} has a separator inside brackets. Give --label_separator.")
    labels = [label for item in items if (label := cell_text(item, place).strip())]
    if len(set(labels)) < len(labels) and set(map(str.casefold, labels)) <= MARKS.keys():
        raise UserError(
            f"{place}: this looks like a 0 or 1 for each label. List the labels that apply, "
            "or give each a column and name those with --label_columns."
        )
    return labels


def _marked(row: Row) -> list[str]:
    marks = {role: row.text(role).strip().casefold() for role in row.cells if role.startswith(MARK)}
    for role, mark in marks.items():
        if mark not in MARKS:
            raise UserError(
                f"{row.place_of(row.columns[role])}: expected 0 or 1, but found {mark[:40]!r}. "
                "If the row is not labelled, list that in --missing_values."
            )
    return [role.removeprefix(MARK) for role, mark in marks.items() if MARKS[mark]]
