"""What a model is trained to do. docs/changing.md shows how to write a task of your own."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from htctune.data.examples import Example
from htctune.data.rows import Encoded
from htctune.data.task_format import ARROW_TYPES
from htctune.tasks.metrics.bootstrap import Metrics, never_predicted
from htctune.tasks.metrics.intervals import Interval
from htctune.trainer.task_loss import Prediction, Scored, TaskLoss


class Task(TaskLoss):
    """A row passes through these members, in this order. Most have a default.

    columns, parse, encode   from the file's row to tokens     data/task_format.py
    head                     which model to load               models/heads.py
    target, summed_loss      from the logits to the loss       trainer/task_loss.py
    decode                   from the logits to a prediction   trainer/task_loss.py
    metrics                  from predictions to scores        tasks/metrics/
    """

    metrics: ClassVar[type[Metrics]]

    @classmethod
    def directions(cls) -> dict[str, bool]:
        return {"loss": False} | cls.metrics.higher_is_better

    @classmethod
    def mistakes(cls) -> Iterator[str]:
        """Gives a message for each mistake in a task that a script has defined."""
        missing = [name for name in ("name", "head", "metrics") if not hasattr(cls, name)]
        for name in missing + ["decode"] * (cls.decode is Task.decode and not cls.generates):
            yield f"{cls.__name__} lacks `{name}`. docs/api.md lists what a task needs."
        if cls.label_type is str and cls.target is Task.target:
            yield (
                f"The labels of {cls.__name__} are texts, which a loss cannot take. Set label_type to float or int, "
                'define `target`, or for named classes subclass htctune.TASKS["classification"].'
            )
        if _is_own(cls.parse) and not _is_own(cls.parse_text) and not _is_own(cls.parse_input):
            yield f"{cls.__name__}.parse would not see rows to predict. Define parse_text and parse_label in its place."
        if _is_own(cls.encode) and not _is_own(cls.encode_inputs):
            yield f"{cls.__name__}.encode would not see rows to predict. Define encode_inputs too, or only parse_text."
        named = next((base for base in cls.__mro__ if "name" in vars(base)), cls)
        if not _is_own(named) and any(map(_is_own, [cls.parse_text, cls.parse_input, cls.encode_inputs, cls.decode])):
            yield f"{cls.__name__} needs a `name` of its own, or the kit's predict.py would take it for {cls.name}."

    def prediction_types(self) -> dict[str, str]:
        """Gives the Arrow type of each column that a prediction adds to its row."""
        return {"prediction": ARROW_TYPES[self.label_type]}

    def score_columns(self) -> list[str]:
        """Names the columns that --all_scores adds, in the order of the logits."""
        if not self.settings.all_scores:
            return []
        return [f"score_{name}" for _, name in sorted(self.model.config.id2label.items())]

    def with_all_scores(self, predictions: list[Prediction], probabilities: Any) -> list[Prediction]:
        if columns := self.score_columns():
            for prediction, scores in zip(predictions, probabilities.tolist(), strict=True):
                prediction |= zip(columns, scores, strict=True)
        return predictions

    def join(self, example: Example, rows: list[Encoded], predictions: list[Prediction]) -> Prediction:
        """Makes the example's prediction from those for the rows that `encode_inputs` made of it."""
        return predictions[0]

    def validation_metrics(self, loss: float, scored: Scored) -> dict[str, float]:
        return {"loss": loss} | self.scores(scored)

    def scores(self, scored: Scored) -> dict[str, float]:
        return self._counted(scored).scores()

    def review(self, rows: list[Any], heed_signal: Callable[[], None]) -> tuple[dict[str, Interval], list[str]]:
        """Gives the validation scores with their intervals, and any warnings. `rows` are from `scored_with_groups`."""
        metrics = self._counted(rows)
        return metrics.intervals(heed_signal), never_predicted(metrics.tables().get("classes", []), "validation")

    def _counted(self, rows: list[Any]) -> Metrics:
        metrics = self.metrics(self.head.classes_among(list(self.model.config.id2label.values())), self.settings)
        for row in rows:
            metrics.count(*row)
        return metrics


def _is_own(member: Any) -> bool:
    return not member.__module__.startswith("htctune.")


def column(rows: Any, name: str) -> Iterable[Any]:
    """Reads one column of a data set, without its others, or of a list of rows."""
    return rows[name] if hasattr(rows, "column_names") else (row[name] for row in rows)
