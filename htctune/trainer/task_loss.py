"""The part of a task that computes with the model: its loss and its predictions. `htctune.Task` builds on this class.

`htctune check` imports the tasks on the access point, which has no torch. So a task imports torch inside its methods.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

from htctune.data.rows import Encoded
from htctune.data.task_format import TaskFormat
from htctune.models.heads import Head
from htctune.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

Autocast = Callable[[], AbstractContextManager]
Backward = Callable[["Tensor"], None]
Prediction = dict[str, Any]  # a row's "prediction", and what the task adds, such as a "score"
Scored = list[tuple[Any, Prediction]]  # each row's true label and its prediction


class TaskLoss(TaskFormat):
    head: ClassVar[Head]
    packs_rows: ClassVar[bool] = False  # whether speed/packing.py may, which changes the draws of dropout
    runs_flat: ClassVar[bool] = False  # whether speed/flat.py may: `loss` gives the model each row's input_ids, once
    model_takes_target_count: ClassVar[bool] = False  # whether the model's own loss divides by `num_items_in_batch`

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.model: Any = None
        self.tokenizer: Any = None
        self.autocast: Autocast = nullcontext
        self.smoothing = 0.0
        self.class_weights: Tensor | None = None
        self.weight_of_class: dict[str, float] = {}
        self.groups: dict[int, int] = {}  # with --group_column: each validation row's group, by a hash of its tokens
        self.is_loss_checked = type(self).summed_loss.__module__.startswith("htctune.")

    def attach(self, model: Any, tokenizer: Any, autocast: Autocast = nullcontext) -> None:
        """Gives the task the model to compute with."""
        self.model, self.tokenizer, self.autocast = model, tokenizer, autocast

    def fit(self, rows: Any) -> None:
        """Takes from the training rows what the loss needs to know of them all, such as the classes' sizes."""

    # What each task defines

    def target(self, row: Encoded) -> Any:
        """Gives what the loss compares the row's logits with. Hugging Face's models call it `labels`."""
        return row["label"]

    def summed_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Sums the loss over a micro-batch. With a mean, micro-batches would not add up to the whole batch."""
        from torch.nn.functional import cross_entropy

        smoothing, weights = (self.smoothing, self.class_weights) if self.model.training else (0.0, None)
        return cross_entropy(logits.float(), targets, weights, reduction="sum", label_smoothing=smoothing)

    def head_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Sums the loss for head_fit.py, on the CPU. Only a task with `fit_head` among its settings needs it."""
        raise NotImplementedError

    def decode(self, logits: "Tensor", rows: list[Encoded]) -> list[Prediction]:
        """Turns each row's logits into a prediction, spelt as the data would spell it."""
        raise NotImplementedError

    def label_in(self, row: Encoded) -> Any:
        """Gives an encoded row's label in the form of a prediction, as `true_label` does for an example."""
        return row["label"]

    def validation_metrics(self, loss: float, scored: Scored) -> dict[str, float]:
        return {"loss": loss}

    def scores_of_guessing(self, scored: Scored) -> dict[str, float]:
        """Gives the F1s that a new head would have on these rows, if they are not 0."""
        return {}

    # What the trainer and the predictor call

    def loss(self, micro_batch: list[Encoded], backward: Backward) -> "Tensor":
        """Trains on a micro-batch: computes its summed loss, and hands that to `backward`."""
        loss = self.checked_loss(self.logits(micro_batch), self._targets(micro_batch))
        backward(loss)
        return loss.detach()

    def evaluate(self, micro_batch: list[Encoded]) -> tuple["Tensor", Scored]:
        logits = self.logits(micro_batch)
        scored = zip(map(self.label_in, micro_batch), self.decode(logits, micro_batch), strict=True)
        return self.summed_loss(logits, self._targets(micro_batch)), list(scored)

    def scored_with_groups(self, micro_batch: list[Encoded]) -> list[tuple[Any, Prediction, int]]:
        """Adds a number to each row's label and prediction, which is the same for rows that depend on each other."""
        keys = [_hash_of(row["input_ids"]) for row in micro_batch]
        scored = zip(self.evaluate(micro_batch)[1], keys, strict=True)
        return [(label, prediction, self.groups.get(key, key)) for (label, prediction), key in scored]

    def note_groups(self, rows: Any, groups: list[int]) -> None:
        self.groups = dict(zip(map(_hash_of, rows["input_ids"]), groups, strict=True))

    def predict(self, rows: list[Encoded]) -> list[Prediction]:
        return self.decode(self.logits(rows), rows)

    def weight_of(self, rows: list[Encoded]) -> float:
        """Gives the number by which a training step's summed loss is divided."""
        return self.count_targets(rows)

    # Helpers

    def checked_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Calls `summed_loss`. One that a script has defined is checked at its first use in training."""
        if self.model.training and not self.is_loss_checked:
            from htctune.trainer.loss_check import check_loss

            check_loss(self, logits, targets)
            self.is_loss_checked = True
        return self.summed_loss(logits, targets)

    def inputs(self, row: Encoded) -> dict[str, Any]:
        return {name: row[name] for name in ("input_ids", "token_type_ids") if row.get(name)}

    def logits(self, rows: list[Encoded]) -> "Tensor":
        with self.autocast():
            return self.model(**self.on_device([self.inputs(row) for row in rows])).logits

    def balance(self, counts: Counter[str]) -> None:
        """Gives each class the same weight in the loss, however few targets it has."""
        classes = self.model.config.id2label.values()
        self.weight_of_class = {
            name: counts.total() / len(counts) / counts.get(name, counts.total()) for name in classes
        }
        self.class_weights = self.tensor(list(self.weight_of_class.values()))

    def tensor(self, numbers: list[float]) -> "Tensor":
        import torch

        return torch.tensor(numbers, dtype=torch.float32, device=self.model.device)

    def padded(self, rows: list[dict[str, Any]]) -> dict[str, "Tensor"]:
        from htctune.trainer.micro_batches import collate

        return collate(rows, self.tokenizer.pad_token_id)

    def on_device(self, rows: list[dict[str, Any]]) -> dict[str, "Tensor"]:
        from htctune.trainer.speed.gpu import to_device

        return {name: to_device(tensor, self.model.device) for name, tensor in self.padded(rows).items()}

    def _targets(self, rows: list[Encoded]) -> "Tensor":
        return self.on_device([{"labels": self.target(row)} for row in rows])["labels"]


def _hash_of(tokens: list[int]) -> int:
    return hash(tuple(tokens)) % 2**64
