"""The part of a task that turns a file's row into tokens. `htctune.Task` builds on this class."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from htctune.data.columns import Layout, fold, is_label_role
from htctune.data.examples import Example, text_example
from htctune.data.labels.collecting import Labels, plain
from htctune.data.rows import Encoded, Row
from htctune.errors import UserError
from htctune.settings.task_facts import TaskFacts

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

    from htctune.data.tokenization import Tokenization

ARROW_TYPES = {str: "string", float: "double", int: "int64"}
# Columns that show a file to be of another task's shape, and the flags that read it.
TELLING_COLUMNS = {
    "--task token_classification": ["tokens tags", "tokens ner_tags", "tokens labels"],
    "--task causal": ["messages", "conversations", "instruction output", "instruction response", "prompt completion"],
    "--task seq2seq": ["source target", "prompt completion"],
    "--task multi_label": ["text labels"],
    "--task classification, or for numbers --task regression": ["text label"],
}


class TaskFormat(TaskFacts):
    """The defaults suit a task that gives each text, or pair of texts, one label."""

    own_settings: ClassVar[tuple[str, ...]] = ("text_pair_column", "missing_values")
    label_type: ClassVar[type] = str  # or float, or int
    label_collector: ClassVar[type[Labels] | None] = None  # for a task whose labels are classes
    column_advice: ClassVar[str] = "Name yours with --text_column and --label_column."
    generates: ClassVar[bool] = False

    # Rows to train on

    def columns(self) -> list[Layout]:
        """Lists the sets of columns that would do, best first. Each maps a role to a column's name."""
        return [self.text_columns() | {"label": self.settings.label_column}]

    def infer_settings(self, rows: Iterable[Row]) -> dict[str, Any]:
        """Gives the defaults of those settings that follow from the first training rows."""
        return {}

    def parse(self, row: Row) -> Example | None:
        """Checks a row to train on. It gives None, which drops the row, if the text or the label is empty."""
        example = self.parse_text(row)
        example.label = self.parse_label(row)
        return example if example.text.strip() and example.label not in (None, "") else None

    def parse_text(self, row: Row) -> Example:
        """Makes the model's input from a row, for training and for predicting alike."""
        return text_example(row)

    def parse_label(self, row: Row) -> Any:
        """Converts the row's label, if it has one. A ValueError stops the run with the row's file and line."""
        return self.label_type(text) if (text := row.text("label").strip()) else None

    def encode(self, examples: list[Example], tokenization: "Tokenization") -> list[Encoded]:
        """Tokenizes examples. Each result has the keys of `row_types`, and may have "is_truncated"."""
        rows = zip(examples, tokenization.tokenize_texts(examples), strict=True)
        return [row | {"label": self.label_type(example.label)} for example, row in rows]

    def row_types(self) -> dict[str, str]:
        """Gives the Arrow type of each key of an encoded row."""
        return {"input_ids": "list of int32", "token_type_ids": "list of int8", "label": ARROW_TYPES[self.label_type]}

    def split(self, row: Encoded, max_length: int) -> list[Encoded]:
        """Cuts a long row into several, for a task that does not truncate."""
        return [row]

    def count_targets(self, rows: list[Encoded]) -> int:
        """Counts what the model has to get right in these rows. The summed loss is divided by that."""
        return len(rows)

    def has_targets(self, row: Encoded) -> bool:
        """Tells whether `encode` made this row. A script can also give the trainer rows of its own."""
        return isinstance(row.get("label"), self.label_type)

    def show(self, row: Encoded, tokenizer: "PreTrainedTokenizerBase") -> str:
        """Describes an encoded row for `htctune check`."""
        return f"{tokenizer.decode(row['input_ids'])!r}\nlabel: {row['label']!r}"

    def check_rows(self, rows: Any, config: "PretrainedConfig") -> list[str]:
        """Refuses training rows that this model cannot learn from, and returns warnings about the others."""
        return []

    def check_labels(self, labels: Iterable[Any]) -> None:
        """Refuses labels of validation or test data that cannot be scored."""

    # Rows to predict, which may come with their true label

    def input_columns(self) -> list[Layout]:
        return [{role: each[role] for role in each if not is_label_role(role)} for each in self.columns()]

    def parse_input(self, row: Row) -> Example | None:
        """Checks a row to predict. It gives None if the row has no text."""
        if any(map(is_label_role, row.cells)) and (example := self.parse(row)):
            return replace(example, is_labelled=True)
        example = self.parse_text(row)
        return example if example.text.strip() else None

    def true_label(self, example: Example) -> Any:
        """Gives the example's label in the form of a prediction, so that the two can be compared."""
        return example.label

    def check_input(self, example: Example, tokenization: "Tokenization") -> None:
        """Refuses now what `encode_inputs` would refuse when the row's turn comes."""

    def encode_inputs(self, examples: list[Example], tokenization: "Tokenization") -> list[list[Encoded]]:
        """Tokenizes each example into the rows that the model is to see, which is most often one."""
        return [[row] for row in tokenization.tokenize_texts(examples)]

    # Helpers

    def is_unlabelled(self, row: Row) -> bool:
        cells = (cell for role, cell in row.cells.items() if is_label_role(role) and self.settings.missing_values)
        return any(self.is_missing(item) for cell in cells for item in (cell if isinstance(cell, list) else [cell]))

    def is_missing(self, label: Any) -> bool:
        """Tells whether the label is one of --missing_values."""
        marks = filter(None, self.settings.missing_values or [])
        return label is not None and any(plain(mark) == plain(str(label)) for mark in marks)

    def as_read(self, text: str) -> str:
        """Gives the text as the tokenizer gets it."""
        return text

    def text_columns(self) -> Layout:
        pair = self.settings.text_pair_column
        return {"text": self.settings.text_column} | ({"pair": pair} if pair else {})

    def advice_for(self, columns: Sequence[str]) -> str:
        """Says what to do about a file whose columns do not fit."""
        found = set(map(fold, columns))
        tasks = [
            flags
            for flags, shapes in TELLING_COLUMNS.items()
            if any(found >= set(map(fold, shape.split())) for shape in shapes)
        ]
        return f"Such columns go with {', or '.join(tasks)}. {self.column_advice}" if tasks else self.column_advice


def parsed(row: Row, parse: Callable[[Row], Example | None]) -> Example | None:
    """Calls a task's parser, and adds the row's place to an error such as that of float("x")."""
    try:
        return parse(row)
    except ValueError as error:
        raise UserError(f"{row.place}: {error}.") from None
