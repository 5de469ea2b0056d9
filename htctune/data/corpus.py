"""Reads the rows to predict or to test on. Unlike training, it keeps every row and all of its cells."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from htctune.data.columns import QUESTION_ROLES, Layout, MissingColumns, advice_on_columns, missing_columns
from htctune.data.examples import Example
from htctune.data.files import read_file, table_of
from htctune.data.labels import Labels
from htctune.data.rows import Row, Table
from htctune.data.trained import ANSWER_COLUMNS, QUESTION_COLUMNS
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.settings.prediction import PredictionSettings

ROWS_TO_FIND_A_TEXT = 10_000  # a file of JSON is refused if none of its first rows has the text's field


@dataclass
class Item:
    row: Row
    question: Example | None  # None if the row has no text
    truth: Any = None  # the right answer, if the row has one


@dataclass
class Corpus:
    name: str  # for messages
    settings: Settings
    task: Any
    files: list[Path] = field(default_factory=list)
    labels: Labels | None = None  # the model's, if it has classes
    split: Any = None  # of a data set, in place of files
    reads_answers: bool = True

    def __iter__(self) -> Iterator[Item]:
        for row in self._rows():
            question = self.task.question(row, self.settings.encoding) if row.cells else None
            if not (question and question.is_answered and self.reads_answers):
                yield Item(row, question)
                continue
            if self.labels:
                self.labels.require(question)
            yield Item(row, question, self.task.truth(question))

    def layouts(self) -> list[Layout]:
        """A corpus may name its columns as the training data did, or in the usual way."""
        layouts = []
        for questions in self._or_usual(self.settings, QUESTION_COLUMNS):
            variants = self._or_usual(questions, ANSWER_COLUMNS)
            answered = [layout for each in variants for layout in self.task.layouts(each) if self.reads_answers]
            bare = [layout for each in variants for layout in self.task.question_layouts(each)]
            layouts += sorted([*answered, *bare], key=lambda layout: layout.keys() == {"text"})
        return [layout for index, layout in enumerate(layouts) if layout not in layouts[:index]]

    def _or_usual(self, settings: Settings, names: tuple[str, ...]) -> list[Settings]:
        if set(names) & set(getattr(settings, "given", names)):
            return [settings]
        return [settings, replace(settings, **{name: getattr(Settings, name) for name in names})]

    def _rows(self) -> Iterator[Row]:
        layouts = self.layouts()
        table = Table(self.settings.columns, *self.settings.table_characters(), whole=True)
        if isinstance(self.settings, PredictionSettings):  # whose input is far more often plain text
            table = replace(table, guesses_conll="tokens" in (table.columns or []))
        with advice_on_columns(self.task), self._advice_on_pairs():
            if self.split is not None:
                from htctune.data.hub_datasets import read_split

                yield from read_split(self.split, layouts, self.name, whole=True)
            for path in self.files:
                yield from _with_a_text(read_file(path, layouts, self.settings.encoding, table), layouts)

    @contextmanager
    def _advice_on_pairs(self) -> Iterator[None]:
        try:
            yield
        except MissingColumns as error:
            if not self.settings.text_pair_column:
                raise
            raise UserError(f"{error} The model judges pairs: give --text_column and --text_pair_column.") from None


def input_corpus(
    settings: PredictionSettings, files: list[Path], encoder: Any, labels: list[str] | None = None
) -> Corpus:
    """For predict.py. `labels` are those of a model that is yet to be trained."""
    task = encoder.task
    corpus = Corpus(settings.input_file, settings, task, files, reads_answers=task.scoring is not None)
    table_of(settings, files, corpus.layouts())  # which refuses a setting that would do nothing
    if task.has_classes:
        outputs = [str(name) for _, name in sorted(encoder.config.id2label.items())]
        corpus.labels = task.label_collector.known(labels or task.classes_among(outputs), "input")
    return corpus


def question_columns(row: Row) -> list[str]:
    return [name for role, name in row.columns.items() if role in QUESTION_ROLES]


def _with_a_text(rows: Iterator[Row], layouts: list[Layout]) -> Iterator[Row]:
    """Any one row of JSON may lack the text, but not all."""
    error: MissingColumns | None = None
    for number, row in enumerate(rows, 1):
        if row.cells:
            error = None
        elif number == 1:
            error = missing_columns(row.place, list(row.record), layouts)
        if error and number == ROWS_TO_FIND_A_TEXT:
            break
        yield row
    if error:
        raise error
