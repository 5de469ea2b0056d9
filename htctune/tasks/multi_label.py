"""Any number of labels for each text, or pair of texts. Each label is a question of its own."""

import re
from collections import Counter
from typing import Any, ClassVar

from htctune.data.columns import Layout
from htctune.data.examples import Example, cell_text, column_place, text_of, text_to_judge
from htctune.data.label_sets import Topics
from htctune.data.lists import list_in
from htctune.data.rows import Encoded, Row
from htctune.errors import UserError
from htctune.scores.classes import LabelSets
from htctune.settings import Settings
from htctune.tasks.task import Task, Tensor, column, example_input, head_of, named_outputs, texts_layout

MARK = "mark for "  # begins the role of a column of 0 and 1
MARKS = dict.fromkeys(["1", "1.", "1.0", "true", "yes"], True)
MARKS |= dict.fromkeys(["0", "0.", "0.0", "false", "no", ""], False)
THRESHOLD = 0.5  # a label applies if its score is higher


class MultiLabel(Task):
    summary = "Any number of labels for each text."
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    sample = "data/requests.csv"
    own_settings = ("text_pair_column", "label_columns", "class_weights")
    column_advice = "Name yours with --text_column and --label_column, or columns of 0 and 1 with --label_columns."
    has_classes = True
    label_collector = Topics
    encoded_types: ClassVar = {
        "input_ids": "list of int32",
        "token_type_ids": "list of int8",
        "classes": "list of string",
    }

    model_class = "AutoModelForSequenceClassification"
    lora_type = "SEQ_CLS"
    always_merges = True
    packs_rows = runs_flat = True
    higher_is_better: ClassVar = {"loss": False, "micro_f1": True, "macro_f1": True}
    main_metric = "micro_f1"
    metric_modules = ("sklearn",)
    scoring = LabelSets
    answer_types: ClassVar = {"prediction": "list of string", "score": "list of double"}

    @staticmethod
    def layouts(settings: Settings) -> list[Layout]:
        texts = texts_layout(settings)
        if settings.label_columns:
            return [texts | {MARK + name: name for name in settings.label_columns}]
        names = ["label", "labels"] if settings.label_column == "label" else [settings.label_column]
        return [texts | {"label": name} for name in names]

    @staticmethod
    def example(row: Row, encoding: str) -> Example | None:
        example = text_to_judge(row, encoding)
        example.labels = _listed(row, encoding) if "label" in row.cells else _marked(row, encoding)
        return example if example.text.strip() else None

    @staticmethod
    def encode(examples: list[Example], encoder: Any) -> list[tuple[Encoded, bool]]:
        encodings = zip(examples, encoder.tokenize_texts(examples), strict=True)
        return [
            (row | {"classes": sorted(set(example.labels))}, is_truncated) for example, (row, is_truncated) in encodings
        ]

    @staticmethod
    def show(row: Encoded, tokenizer: Any) -> str:
        return f"{tokenizer.decode(row['input_ids'])!r}\nlabels: {row['classes']!r}"

    @staticmethod
    def has_targets(row: Encoded) -> bool:
        return row.get("classes") is not None

    @staticmethod
    def truth(example: Example) -> list[str]:
        if not example.labels:
            example.remarks.append(
                "the row has no label. If other rows have, it is scored as one that none applies to."
            )
        return sorted(set(example.labels))

    @staticmethod
    def was_learnt_by(config: dict[str, Any]) -> bool:
        outputs, problem = head_of(config)
        return outputs > 1 and problem in (None, "multi_label_classification")

    @staticmethod
    def model_options(labels: list[str]) -> dict[str, Any]:
        return named_outputs(labels) | {"problem_type": "multi_label_classification"}

    @classmethod
    def usage(cls, tokenizer: Any) -> str:
        return (
            "from transformers import pipeline\n\n"
            'classify = pipeline("text-classification", model=folder)\n'
            f"(scores,) = classify([{example_input(tokenizer)}], truncation=True, top_k=None)\n"
            f'print([each["label"] for each in scores if each["score"] > {THRESHOLD}])'
        )

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.usual_labels: list[str] = []  # those that most training rows have

    def fit(self, rows: Any, balances_classes: bool) -> None:
        from htctune.worker.pretrained import start_new_head_at

        counts = Counter(name for names in column(rows, "classes") for name in names)
        with_label = self.zeros(1).new_tensor([counts[name] for name in self.model.config.id2label.values()])
        odds = with_label.clamp(min=1) / (len(rows) - with_label).clamp(min=1)
        self.usual_labels = [name for name, count in counts.items() if count > len(rows) / 2]
        if balances_classes:  # the rows that have a label weigh as much as those that lack it
            self.class_weights = 1 / odds
        else:
            start_new_head_at(odds.log(), self.model)

    def labels(self, row: Encoded) -> Any:
        return [float(name in row["classes"]) for name in self.model.config.id2label.values()]

    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        weights = self.class_weights if self.model.training else None
        losses = binary_cross_entropy_with_logits(logits.float(), labels, pos_weight=weights, reduction="none")
        return losses.mean(-1).sum()

    def outcomes_of(self, micro_batch: list[Encoded], logits: Tensor) -> list[Any]:
        return [(row["classes"], list(found)) for row, found in zip(micro_batch, self._found(logits), strict=True)]

    def metrics(self, loss: float) -> dict[str, float]:
        return {"loss": loss} | self._f1s(self.outcomes)

    def scores_of_guessing(self) -> dict[str, float]:
        return self._f1s([(truth, self.usual_labels) for truth, _ in self.outcomes])

    def _f1s(self, outcomes: list[Any]) -> dict[str, float]:
        from sklearn.metrics import f1_score
        from sklearn.preprocessing import MultiLabelBinarizer

        table = MultiLabelBinarizer(classes=list(self.model.config.id2label.values()), sparse_output=True)
        truths, guesses = map(table.fit_transform, zip(*outcomes, strict=True))
        scores = {f"{kind}_f1": f1_score(truths, guesses, average=kind, zero_division=0) for kind in ("micro", "macro")}
        return {name: float(score) for name, score in scores.items()}

    def predict(self, rows: list[Encoded], tokenizer: Any) -> list[dict[str, Any]]:
        return [{"prediction": list(found), "score": list(found.values())} for found in self._found(self.logits(rows))]

    def _found(self, logits: Tensor) -> list[dict[str, float]]:
        """For each row, the labels that apply and their scores."""
        names = self.model.config.id2label
        return [
            {names[index]: score for index, score in enumerate(scores) if score > THRESHOLD}
            for scores in logits.float().sigmoid().tolist()
        ]


def _listed(row: Row, encoding: str) -> list[str]:
    cell, place = row.cells["label"], column_place(row, row.columns["label"])
    items = list_in(cell, place)
    if items is None:
        text = cell_text(cell, place, encoding)
        if len(set(text) & set(",;|")) > 1:
            raise UserError(f'{place}: {text[:60]!r} has two kinds of separator. Use one, or a list: ["a, b", "c"].')
        items = re.split("[,;|\n]", text)
        if any(max(map(item.rfind, "([{")) > max(map(item.rfind, ")]}")) for item in items[:-1]):
            raise UserError(f'{place}: {text[:60]!r} has a separator inside brackets. Write a list: ["a (b, c)", "d"].')
    labels = [label for item in items if (label := cell_text(item, place, encoding).strip())]
    if len(set(labels)) < len(labels):
        if set(map(str.casefold, labels)) <= MARKS.keys():
            raise UserError(
                f"{place}: this looks like a 0 or 1 for each label. List the labels that apply, "
                "or give each a column and name those with --label_columns."
            )
        row.remarks.append(
            "a label is listed twice, and counts once. For a tag on each word, give --task token_classification."
        )
    return labels


def _marked(row: Row, encoding: str) -> list[str]:
    marks = {role: text_of(row, role, encoding).strip().casefold() for role in row.cells if role.startswith(MARK)}
    for role, mark in marks.items():
        if mark not in MARKS:
            raise UserError(f"{column_place(row, row.columns[role])}: expected 0 or 1, but found {mark[:40]!r}.")
    if "" in marks.values():
        row.remarks.append("an empty cell is read as 0. Remove the rows that have not been labelled.")
    return [role.removeprefix(MARK) for role, mark in marks.items() if MARKS[mark]]
