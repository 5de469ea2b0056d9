"""Reads the rows to predict or to test on. Unlike training, it keeps every row and all of its cells."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from htctune.data.columns import Layout, MissingColumns, advice_on_columns, fold, is_label_role, missing_columns
from htctune.data.examples import Example, group_in
from htctune.data.formats.files import FILE, LINE, read_file, read_options, refuse_idle_options
from htctune.data.formats.writers import as_cell
from htctune.data.labels.collecting import Labels
from htctune.data.rows import Row
from htctune.data.splits.hold_out import QUESTION, keys_of, read_keys
from htctune.data.splits.trained_texts import TrainedTexts
from htctune.data.task_format import TaskFormat, parsed
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.settings.prediction import INPUT_COLUMNS, LABEL_COLUMNS, PredictionSettings

ID_COLUMN = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[Dd]$")
ROWS_TO_FIND_A_TEXT = 10_000  # a file of JSON is refused if none of its first rows has the text's field


@dataclass
class Item:
    row: Row
    example: Example | None  # None if the row has no text
    label: Any = None  # the true one, if the row has it
    is_trained_on: bool = False  # of a row with a label

    @property
    def record(self) -> dict[str, Any]:
        return self.row.record

    def characters(self) -> int | None:
        return self.example.characters() if self.example else None


@dataclass
class Corpus:
    name: str  # for messages
    task: TaskFormat
    files: list[Path] = field(default_factory=list)
    labels: Labels | None = None  # the model's, if it has classes
    split: Any = None  # of a data set, in place of files
    reads_labels: bool = True
    trained: TrainedTexts = field(default_factory=TrainedTexts)
    label_range: Sequence[float] = ()  # of the training data's numbers, if that is known

    @property
    def settings(self) -> Settings:
        return self.task.settings

    def __iter__(self) -> Iterator[Item]:
        for row in self._rows():
            if not self.reads_labels or self.task.is_unlabelled(row):
                row.cells = {role: cell for role, cell in row.cells.items() if not is_label_role(role)}
            example = parsed(row, self.task.parse_input) if row.cells else None
            if not (example and example.is_labelled and self.reads_labels):
                yield Item(row, example)
                continue
            example.group, example.id = _group_of(row, self.settings), _id_of(row)
            if self.labels:
                self.labels.require(example)
            key = read_keys(keys_of(example))[0, QUESTION]
            yield Item(row, example, self.task.true_label(example), key in self.trained)

    def layouts(self) -> list[Layout]:
        """Lists the sets of columns that would do.

        A corpus may name its columns as the training data did, or in the usual way.
        """
        layouts = []
        for settings in self._or_usual(self.settings, INPUT_COLUMNS):
            variants = [type(self.task)(each) for each in self._or_usual(settings, LABEL_COLUMNS)]
            labelled = [layout for task in variants for layout in task.columns() if self.reads_labels]
            bare = [layout for task in variants for layout in task.input_columns()]
            layouts += sorted([*labelled, *bare], key=lambda layout: layout.keys() == {"text"})
        return [layout for index, layout in enumerate(layouts) if layout not in layouts[:index]]

    def _or_usual(self, settings: Settings, names: tuple[str, ...]) -> list[Settings]:
        if not isinstance(settings, PredictionSettings) or set(names) & set(settings.given):
            return [settings]
        return [settings, replace(settings, **{name: getattr(Settings, name) for name in names})]

    def _rows(self) -> Iterator[Row]:
        layouts = self.layouts()
        options = read_options(self.settings, whole=True)
        if is_input := isinstance(self.settings, PredictionSettings):  # which is far more often plain text
            options = replace(options, guesses_conll="tokens" in (options.columns or []))
        read = {fold(name) for layout in replace(self, reads_labels=True).layouts() for name in layout.values()}
        with advice_on_columns(self.task.advice_for), self._advice_on_pairs():
            if self.split is not None:
                from htctune.data.formats.hub_datasets import read_split

                yield from read_split(self.split, layouts, self.name, whole=True)
            for path in self.files:
                wanted = self._layouts_of_folder(path) if path.is_dir() else layouts
                for row in _with_a_text(read_file(path, wanted, options), layouts):
                    yield _with_its_source(row, path, read) if is_input and row.cells else row

    def _layouts_of_folder(self, folder: Path) -> list[Layout]:
        """The subfolders of a corpus are often years or authors, and only sometimes the model's classes."""
        is_test, known = not isinstance(self.settings, PredictionSettings), self.labels.seen if self.labels else {}
        has_labels = is_test or any(each.name in known for each in folder.glob("*/"))
        return [*self.task.columns() * has_labels, *self.task.input_columns()]

    @contextmanager
    def _advice_on_pairs(self) -> Iterator[None]:
        try:
            yield
        except MissingColumns as error:
            if not self.settings.text_pair_column:
                raise
            raise UserError(f"{error} The model judges pairs: give --text_column and --text_pair_column.") from None


def input_corpus(
    task: TaskFormat, files: list[Path], classes: list[str], trained: TrainedTexts | None = None
) -> Corpus:
    """Describes the input of predict.py. `classes` are those that the model knows."""
    assert isinstance(task.settings, PredictionSettings)
    corpus = Corpus(task.settings.input_file, task, files, trained=trained or TrainedTexts())
    refuse_idle_options(task.settings, files, corpus.layouts())
    if task.label_collector:
        corpus.labels = task.label_collector.known(classes, "input")
    return corpus


def text_columns(row: Row) -> list[str]:
    return [name for role, name in row.columns.items() if not is_label_role(role)]


def _with_a_text(rows: Iterator[Row], layouts: list[Layout]) -> Iterator[Row]:
    """Yields the rows, and refuses a file whose first rows all lack the text. Any one row of JSON may lack it."""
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


def _with_its_source(row: Row, path: Path, read: set[str]) -> Row:
    """Adds the file and the line to a row that has no column to be known by. `read` are those of texts and labels."""
    if all(fold(name) in read or isinstance(cell, list) for name, cell in row.others.items()):
        source = {FILE: str(path), LINE: int(row.place.rpartition(" ")[2])}
        row.others |= {name: value for name, value in source.items() if name not in row.record}
        row.record = source | row.record
    return row


def _id_of(row: Row) -> str:
    """Reads the column `id`, or else the first whose name ends so, such as `doc_id`."""
    names = [name for name in row.others if ID_COLUMN.search(name)]
    return as_cell(row.others[min(names, key=lambda name: fold(name) != "id")]) if names else ""


def _group_of(row: Row, settings: Settings) -> str:
    cells = (cell for name, cell in row.record.items() if fold(name) == fold(settings.group_column or ""))
    return group_in(next(cells, None), row.place) if settings.group_column else ""
