"""--task classification"""

from collections import Counter
from typing import TYPE_CHECKING, Any

from htctune.data.labels.collecting import Labels, label_of
from htctune.data.rows import Encoded, Row
from htctune.errors import UserError
from htctune.models.heads import OneLabelHead
from htctune.tasks.metrics.classes import OneLabel
from htctune.tasks.task import Task, column
from htctune.trainer.task_loss import Prediction

if TYPE_CHECKING:
    from torch import Tensor


class Classification(Task):
    """One label for each text, or pair of texts."""

    name = "classification"
    sample = "data/sample.csv"
    own_settings = (*Task.own_settings, "label_smoothing_factor", "class_weights", "fit_head", "all_scores")
    column_advice = (
        "Name yours with --text_column and --label_column. Use --task multi_label for a column of 0 and 1 for each "
        "label, and --task causal or --task seq2seq for a model that generates text."
    )
    label_collector = Labels
    head = OneLabelHead()
    metrics = OneLabel
    runs_flat = True

    def parse_label(self, row: Row) -> str:
        return label_of(row)

    def target(self, row: Encoded) -> int:
        if row["label"] not in self.model.config.label2id:
            raise UserError(f"The label {row['label']!r} is not among those that the model was trained on.")
        return self.model.config.label2id[row["label"]]

    def decode(self, logits: "Tensor", rows: list[Encoded]) -> list[Prediction]:
        probabilities = logits.float().softmax(-1)
        scores, classes = probabilities.max(-1)
        names = [self.model.config.id2label[number] for number in classes.tolist()]
        best = [{"prediction": name, "score": score} for name, score in zip(names, scores.tolist(), strict=True)]
        return self.with_all_scores(best, probabilities)

    def prediction_types(self) -> dict[str, str]:
        return {"prediction": "string", "score": "double"} | dict.fromkeys(self.score_columns(), "double")

    @classmethod
    def watched_metric(cls) -> str:
        """Names the loss, which is a finer measure for early stopping than the accuracy."""
        return "loss"

    def fit(self, rows: Any) -> None:
        if self.settings.class_weights == "balanced":
            self.balance(Counter(column(rows, "label")))

    def head_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Weighs all classes alike, or the penalty on the weights would leave the rare ones out."""
        from torch.nn.functional import cross_entropy

        weights = 1 / targets.bincount(minlength=logits.shape[1]).clamp(min=1).to(logits)
        return cross_entropy(logits, targets, weights) * len(targets)

    def weight_of(self, rows: list[Encoded]) -> float:
        return sum(self.weight_of_class.get(row["label"], 1) for row in rows)
