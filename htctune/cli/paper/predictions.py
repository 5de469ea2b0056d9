"""Finds the predictions that a name stands for, and reads them with what is known of their model and input."""

import glob
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, field
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import Any

from htctune.cli.runs.names import run_named
from htctune.cli.spread.shard_plan import ShardPlan
from htctune.cli.study.study_plan import Study
from htctune.cli.submit.recall import recall
from htctune.data.columns import fold, is_label_role, named
from htctune.data.corpus.items import Corpus, input_corpus
from htctune.data.examples import Example, group_in
from htctune.data.formats.files import read_file
from htctune.data.formats.writers import FORMULA, as_cell
from htctune.data.labels.collecting import NUMBER, plain
from htctune.data.rows import ReadOptions, Row, cell_text, has_content
from htctune.data.sources import find_files
from htctune.data.splits.hold_out import QUESTION, keys_of, read_keys
from htctune.data.splits.trained_texts import TrainedTexts
from htctune.data.task_format import parsed
from htctune.errors import Failure, UserError
from htctune.log import printable
from htctune.models.source import find_model
from htctune.models.training_note import NOTED, texts_of_model
from htctune.settings import Settings
from htctune.storage.archive import fingerprint
from htctune.storage.delivered import is_intact
from htctune.storage.store import (
    BASELINE_PREDICTIONS,
    PREDICTIONS,
    TEST_PREDICTIONS,
    VALIDATION_PREDICTIONS,
    Store,
    run_folder,
)
from htctune.tasks import TASKS, Task
from htctune.tasks.as_trained import as_trained
from htctune.tasks.classification import Classification
from htctune.tasks.multi_label import MARKS, MultiLabel
from htctune.tasks.regression import Regression

PREDICTION, TRAINED_ON = "prediction", "trained_on"
ADDED = re.compile("prediction|score|score_.*|truncated|trained_on", re.DOTALL)  # the columns of a model
OF_A_RUN = (PREDICTIONS, TEST_PREDICTIONS, VALIDATION_PREDICTIONS, BASELINE_PREDICTIONS)
KINDS = (Classification, MultiLabel, Regression)
ROWS_TO_TELL_THE_TASK = 1000


@dataclass
class Predictions:
    name: str
    files: list[Path]
    settings: dict[str, Any] = field(default_factory=dict)  # those that say how to read a row
    trained: TrainedTexts | None = None
    corpus: Corpus | None = None  # the input, which has the texts
    classes: list[str] = field(default_factory=list)  # the model's, if they are known
    is_of_a_model: bool = False  # and not of a user's function, or a table from elsewhere
    unpredicted: int = 0  # rows, once all have been read

    @cached_property
    def task(self) -> Task:
        settings = Settings("", **{name: value for name, value in self.settings.items() if value is not None})
        kind = TASKS.get(settings.task) if self.settings.get("task") else self._task_of_cells()
        if not kind or kind not in KINDS:
            raise UserError(f"{self.name} is of --task {settings.task}. This needs classes, several labels or numbers.")
        return kind(settings)

    def __iter__(self) -> Iterator[Row]:
        """Yields the rows that have a prediction, with all of the input's columns if that is still there."""
        rows = (row for path in self.files for row in read_table(path, PREDICTION))
        items = self.corpus if self.corpus else itertools.repeat(None)
        unpredicted = 0
        for row, item in zip(rows, items, strict=bool(self.corpus)):
            if PREDICTION not in row.record:
                raise UserError(f"{row.place}: there is no column {PREDICTION!r}.")
            if item:
                row.record = side_by_side(item.record, _added_cells(row)) | row.record
                row.cells = item.row.cells
            if self._is_prediction(row.record[PREDICTION]):
                yield row
            else:
                unpredicted += 1
        self.unpredicted = unpredicted

    def prediction_of(self, row: Row) -> Any:
        task = type(self.task)(Settings("", label_column=PREDICTION))
        return _label(task, row, {"label": PREDICTION})

    def label_of(self, row: Row) -> Any:
        """Reads the true label as a test would. It is None if the row has none."""
        layouts = [{role: name for role, name in each.items() if is_label_role(role)} for each in self.task.columns()]
        for layout in [*layouts, {"label": "label"}]:
            if all(found := [column_of(row, name) for name in layout.values()]):
                return _label(self.task, row, dict(zip(layout, map(str, found), strict=True)))
        wanted = " and ".join(map(repr, layouts[0].values()))
        raise UserError(f"{row.place}: there are no true labels in {wanted}. Name their column with --label_column.")

    def example_of(self, row: Row) -> Example:
        """Gives the row's text and group, as far as it has them."""
        cells = {role: cell_of(row, name) for role, name in self.task.text_columns().items()}
        cells |= {role: cell for role, cell in row.cells.items() if role in cells}
        texts = {role: cell_text(cell, row.place) for role, cell in cells.items()}
        name = self.task.settings.group_column
        group = group_in(required_cell(row, name), row.place) if name else ""
        return Example(row.place, texts["text"], texts.get("pair"), group=group)

    def is_trained_on(self, row: Row) -> bool:
        if (mark := as_cell(row.record.get(TRAINED_ON)).strip().lower()) not in MARKS:
            raise UserError(f"{row.place}: {TRAINED_ON} is {mark!r}. Write 1 or true if the model trained on the row.")
        if MARKS[mark]:
            return True
        return self.trained is not None and read_keys(keys_of(self.example_of(row)))[0, QUESTION] in self.trained

    def _is_prediction(self, cell: Any) -> bool:
        if not has_content(cell):  # the kit writes "no label applies" as [], and others as an empty cell
            return cell == [] or (self.settings.get("task") == MultiLabel.name and not self.is_of_a_model)
        return all(plain(str(cell)) != plain(mark) for mark in self.settings.get("missing_values") or [])

    def _task_of_cells(self) -> type[Task]:
        cells = [str(row.record[PREDICTION]) for row in itertools.islice(self, ROWS_TO_TELL_THE_TASK)]
        if cells and all(cell.startswith("[") and cell.endswith("]") for cell in cells):
            return MultiLabel
        are_numbers = all(map(NUMBER.fullmatch, cells))
        return (
            Regression if are_numbers and any(float(cell.replace(",", ".")) % 1 for cell in cells) else Classification
        )


def find_predictions(name: str, of_a_corpus: bool, **flags: Any) -> list[Predictions]:
    """A study stands for its corpus, or for the test of each of its chosen runs. Flags win over what a run knows."""
    path = Path(name)
    home = path.resolve().parent
    if path.name in OF_A_RUN and path.exists() and home == run_folder(home.name).resolve():
        found = [of_run(home.name, path.name if path.is_file() else TEST_PREDICTIONS)]
    elif study := (None if "/" in name else Study.read(name)):
        run_named(name)  # which refuses one that has not chosen yet
        if of_a_corpus and not study.prediction:
            raise UserError(f"The study {name} has labelled no corpus. Give its name to `htctune predict` first.")
        found = list(map(of_run, [str(study.prediction)] if of_a_corpus else study.settings[str(study.chosen)]))
    elif "/" not in name and not path.is_file() and (runs := _runs_like(name, of_a_corpus)):
        found = list(map(of_run, runs))
    else:
        found = [Predictions(name, sorted(path.glob("part-*")) or _tables(name))]
    if flags.get("missing_values") is not None:
        flags["missing_values"] = [mark.strip() for mark in flags["missing_values"].split(",")]
    for each in found:
        each.settings |= {flag: value for flag, value in flags.items() if value is not None}
        if flags.get("label_column"):
            each.settings["label_columns"] = None
    return found


def read_table(path: Path, column: str, encoding: str = "utf-8") -> Iterator[Row]:
    """Reads a table that has this column, and undoes the apostrophe that the kit puts before a formula."""
    for row in read_file(path, named([column]), ReadOptions(encoding=encoding, whole=True, all_columns=True)):
        row.cells = {}
        for name, cell in row.record.items():
            if isinstance(cell, str) and cell.startswith("'") and path.suffix == ".csv" and FORMULA.match(cell):
                row.record[name] = cell[1:]
        yield row


def own_cells(row: Row) -> dict[str, Any]:
    """Gives the cells that came from the user, and not from the model."""
    added = _added_cells(row)
    return {name: cell for name, cell in row.record.items() if name not in added}


def side_by_side(own: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """Joins the user's cells and a model's, as a table of predictions does."""
    return {f"input_{name}" if name in added else name: cell for name, cell in own.items()} | added


def _added_cells(row: Row) -> dict[str, Any]:
    """A model's columns begin with its prediction, so a column `score` before that is the user's."""
    last = itertools.dropwhile(lambda name: name != PREDICTION, row.record)
    return {name: row.record[name] for name in last if ADDED.fullmatch(name)}


def column_of(row: Row, name: str) -> str | None:
    """Finds the user's column. If a model's has the same name, the kit has put input_ before the user's."""
    if ADDED.fullmatch(name) and f"input_{name}" in row.record:
        return f"input_{name}"
    return name if name in row.record else next((each for each in row.record if fold(each) == fold(name)), None)


def cell_of(row: Row, name: str) -> Any:
    return row.record.get(column_of(row, name) or name)


def required_cell(row: Row, name: str) -> Any:
    if not column_of(row, name):
        raise UserError(f"{row.place}: there is no column {name!r}, but only {', '.join(map(repr, row.record))}.")
    return cell_of(row, name)


def warn(text: str) -> None:
    print(printable(f"Warning: {text}"), file=sys.stderr)


def _label(task: Task, row: Row, columns: dict[str, str]) -> Any:
    own = Row.of(row.place, row.record, columns)
    if task.is_unlabelled(own):
        return None
    own.cells["text"], own.columns = "any", columns | {"text": "text"}
    example = parsed(own, task.parse)
    return task.true_label(example) if example else None


def _runs_like(pattern: str, of_a_corpus: bool) -> list[str]:
    """A pattern such as 'topics-seed*' names the seeds of one setting. So does what a sweep's names for them share."""
    patterns = [pattern, f"{pattern}-seed[0-9]*", f"{pattern}-fold[0-9]*"]
    found = next(filter(None, (sorted(Path("results").glob(f"{each}/")) for each in patterns)), [])
    tested = [path for path in found if (path / TEST_PREDICTIONS).exists() and not of_a_corpus]
    return [path.name for path in tested or found if path.name[0] != "."]


def _tables(pattern: str) -> list[Path]:
    if Path(pattern).is_dir() or not (Path(pattern).is_file() or glob.has_magic(pattern)):
        raise UserError(f"{pattern} is no run, study or table of predictions. Check the name.")
    return find_files(pattern, "predictions")


def of_run(name: str, table: str = TEST_PREDICTIONS) -> Predictions:
    folder, plan = run_folder(name), ShardPlan.read(name)
    record = Store(folder).read_record()
    if plan and not plan.gather():
        raise UserError(f"{name} is not whole yet. See htctune status.")
    files = sorted(folder.glob(f"{PREDICTIONS}/part-*")) or list(folder.glob(table))
    if not files:
        raise UserError(f"{name} has no predictions. To test it: htctune submit {name} --test_file FILE")
    identity = plan.identity if plan else record.identity if record else {}
    known = record.settings if record else identity
    found = Predictions(name, files, {each: known.get(each) for each in (*NOTED, "group_column")})
    found.is_of_a_model = bool(known.get("task"))
    scored = record.test.get("classes", []) if record else []
    found.classes = plan.classes if plan else [line["label"] for line in scored]
    if "task" in identity and "input" in identity:
        if record and not is_intact(record, folder):  # so its rows may no longer be in the input's order
            raise UserError(f"{files[0]} has been changed. To use it as it is, copy it elsewhere and name the copy.")
        with suppress(Failure):
            _add_model_and_input(found, identity)
        if not (found.corpus and found.trained and found.trained.is_complete):
            needs = "the model with its checksums, and the input as it was"
            warn(f"The kit cannot tell all the rows of {name} that were trained on. For that, it needs {needs}.")
    return found


def _add_model_and_input(found: Predictions, identity: dict[str, Any]) -> None:
    with redirect_stderr(StringIO()):  # which would list the flags
        settings = recall([found.name]).prediction_settings()
    source = find_model(settings, identity)
    if source.pin == identity["model"]:
        found.trained, settings = texts_of_model(source), as_trained(settings, source, TASKS)
        if fingerprint(files := find_files(settings.input_file, "input_file")) == identity["input"]:
            found.corpus = input_corpus(TASKS[settings.task](settings), files, [])
            found.corpus.reads_labels = False
