"""Holds labels and predictions to the rules of training, since a table may come from anywhere."""

from dataclasses import dataclass, field
from typing import Any

from htctune.cli.paper.predictions import Predictions, warn
from htctune.cli.paper.spellings import as_list
from htctune.data.labels.collecting import joint_in, plain
from htctune.data.labels.missing import Numbers, marks_among, refuse_marks
from htctune.errors import UserError
from htctune.tasks.classification import Classification


@dataclass
class SeenLabels:
    """The true labels and the predicted classes of a table, each with its first place."""

    table: Predictions
    true: dict[Any, str] = field(default_factory=dict)
    predicted: dict[str, str] = field(default_factory=dict)

    def see_label(self, label: Any, place: str) -> None:
        for each in as_list(label):
            self.true.setdefault(each, place)

    def see_prediction(self, prediction: Any, place: str) -> None:
        for each in [] if isinstance(prediction, float) else as_list(prediction):
            self.predicted.setdefault(each, place)

    def refuse_doubtful(self) -> None:
        table, numbers = self.table, {label: place for label, place in self.true.items() if isinstance(label, float)}
        classes = {label: place for label, place in (self.predicted | self.true).items() if label not in numbers}
        accepted = {*self.predicted, *table.classes} if table.is_of_a_model else set()  # by its training
        marks = {label: place for label, place in marks_among(classes).items() if label not in accepted}
        refuse_marks(marks | Numbers(numbers).stray_codes(), table.task.settings)
        known = set(map(plain, classes))
        joined = [label for label in classes if joint_in(label, known)]
        if joined and isinstance(table.task, Classification) and not table.settings.get("task"):
            raise UserError(
                f"{classes[joined[0]]}: {joined[0]!r} is made of other labels. If it stands for several, part them as "
                "in a;b, and give --task multi_label. If it is one, give --task classification."
            )

    def refuse_other_spellings(self) -> None:
        if self.true and self.predicted and self.predicted.keys().isdisjoint(self.true):
            label, place = next(iter(self.true.items()))
            raise UserError(
                f"{place}: no label, such as {label!r}, is one that {self.table.name} predicts, such as "
                f"{min(self.predicted)!r}. Spell them alike."
            )

    def warn_of_strays(self) -> None:
        if strays := [name for name in self.predicted if name not in self.true]:
            warn(
                f"{self.predicted[strays[0]]}: no row has the label {strays[0]!r}, so this prediction counts as wrong. "
                f"If it is only misspelt, correct it. There are {len(strays):,} such label(s)."
            )
