"""Gives a task's examples from a run's files or data set, and keeps account of all that it passes over."""

import itertools
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from htctune.data.columns import NO_HEADER, SIDE_COLUMNS, advice_on_columns, fold
from htctune.data.examples import Example, group_in
from htctune.data.formats.files import read_file, read_options, refuse_idle_options
from htctune.data.formats.hub_datasets import class_names, load_splits, read_split
from htctune.data.labels.collecting import Labels
from htctune.data.labels.missing import refuse_marks
from htctune.data.overview import Overview
from htctune.data.remarks import Counts, Remarks
from htctune.data.rows import Row
from htctune.data.sources import DataSource
from htctune.data.task_format import TaskFormat, parsed
from htctune.data.unknown_tokens import TextSample
from htctune.errors import UserError
from htctune.storage.migrations import Rules

LOOK_AHEAD = 1000  # the rows that settings are inferred from
PAIRS = [{"premise", "hypothesis"}, {"sentence1", "sentence2"}, {"question1", "question2"}, {"text", "textpair"}]
PAIRS += [{"question", name} for name in ("passage", "context", "sentence")]


class Reader:
    def __init__(self, source: DataSource, task: TaskFormat, rules: Rules, sample: int | None = None) -> None:
        """With `sample`, only that many rows of a data set are downloaded."""
        self.files, self.task, self.rules, self.sample = source.files, task, rules, sample
        self.settings = settings = task.settings
        self.name = f"the data set {settings.dataset_name}"
        group = {"group": settings.group_column} if settings.group_column else {}
        self.layouts = [layout | group for layout in task.columns()]
        self.options = read_options(settings, rules)
        refuse_idle_options(settings, list(itertools.chain(*source.files.values(), source.test_files)), self.layouts)
        self.splits = load_splits(settings, source, streaming=bool(sample)) if settings.dataset_name else {}
        self.roles = [role for role in ("train", "validation") if role in self.files or role in self.splits]
        if settings.folds and "validation" in self.roles:
            self.roles.remove("validation")
        with advice_on_columns(task.advice_for):
            names = class_names(self.splits["train"], self.layouts, self.name) if self.splits else None
            inferred = task.infer_settings(itertools.islice(self._rows("train"), LOOK_AHEAD))
        self.inferred = settings.fill_in(inferred if rules.infers_words else {})
        collector = task.label_collector or Labels
        self.declared = settings.label_columns or collector.declared(names)
        as_typed = bool(self.declared) or not rules.merges_label_spellings or settings.tagging == "words"
        self.labels = collector(dict.fromkeys(self.declared or [], 0), as_typed=as_typed)
        self.sees_all_labels = not (sample and self.splits)
        self.remarks, self.overview = Remarks(), Overview()
        self.texts: dict[str, TextSample] = {role: TextSample() for role in self.roles}

    def read_again(self) -> None:
        """Prepares to read data that has passed its checks before, now with all of its columns."""
        self.options, self.sees_all_labels = replace(self.options, all_columns=True), False

    def examples(self, role: str, counts: Counts) -> Iterator[Example]:
        return (example for _, example in self.rows(role, counts))

    def rows(self, role: str, counts: Counts) -> Iterator[tuple[Row, Example]]:
        check_label = self.labels.require if role == "validation" and self.sees_all_labels else self.labels.learn
        with advice_on_columns(self.task.advice_for):
            for row in self._rows(role):
                if not self.rules.reads_side_columns:  # it goes on with the columns that it began with
                    self._set_others_aside(row)
                row, group = self._take_group(row) if self.settings.group_column else (row, "")
                offered = list(row.others)
                example = None if self.task.is_unlabelled(row) else parsed(row, self.task.parse)
                taken = [name for name in offered if name not in row.others]
                self.remarks.see_columns([*row.columns.values(), *taken], row.others)
                self.remarks.add(row.place, row.remarks)
                if not example:
                    counts.dropped_empty += 1
                    counts.first_dropped = counts.first_dropped or row.place
                    continue
                if self.settings.group_column and not group:
                    raise UserError(f"{row.place_of(self.settings.group_column)}: the group is empty. Fill it in.")
                example.group = group
                if self.task.label_collector:
                    self._refuse_a_row_as_header(row, example)
                    check_label(example)
                if self.rules.refuses_doubtful_data:
                    self._refuse_half_a_pair(row)
                    self.texts[role].see(example)
                if not self.task.generates:
                    self.overview.see(example, self.task.true_label(replace(example, remarks=[])))
                yield row, example

    def summary(self) -> dict[str, Any]:
        """Checks the labels as a whole, and describes what has been read."""
        conflict, numbers = self.overview.describe_conflicts(), self.overview.numbers
        if self.task.label_collector:
            self.labels.check() if self.sees_all_labels else self.labels.refuse_other_tasks()
        if self.rules.refuses_doubtful_data:
            self.labels.refuse_doubtful(self.settings, conflict)
            refuse_marks(numbers.stray_codes() if "missing_values" in self.task.own_settings else {}, self.settings)
        summary = self.remarks.summary()
        summary |= {"label_counts": self.labels.counts(), "inferred": self.inferred}
        summary |= {"range": [min(numbers), max(numbers)]} if numbers else {}
        summary["remarks"] += [f"{conflict}. No model can get both right."] if conflict else []
        if "validation" in self.splits and self.settings.folds:
            summary["remarks"].append("The data set's validation split is not used, since a fold takes its place.")
        return summary | {"labels": self.declared or self.labels.in_order()}

    def _rows(self, role: str) -> Iterator[Row]:
        if role not in self.files:
            rows = read_split(self.splits[role], self.layouts, f"{self.name}, {role}", self.options.all_columns)
            return itertools.islice(rows, self.sample)
        return (row for path in self.files[role] for row in read_file(path, self.layouts, self.options))

    def _take_group(self, row: Row) -> tuple[Row, str]:
        """Separates the group from the row. The task gets the row as it would without --group_column."""
        columns = dict(row.columns)
        name = columns.pop("group")
        self.remarks.see_columns([name], [])
        plain = Row(row.place, {role: row.cells[role] for role in columns}, columns, row.record)
        plain.others.update(row.others if name in columns.values() else row.others | {name: row.cells["group"]})
        plain.remarks.extend(row.remarks)
        return plain, group_in(row.cells["group"], row.place_of(name))

    def _set_others_aside(self, row: Row) -> None:
        self.remarks.see_columns([], row.others)
        if self.task.generates and (column := row.find(*itertools.chain(*SIDE_COLUMNS.values()))):
            row.remarks.append(f"an earlier release began this run without {column!r}. A new run would heed it.")
        row.others.clear()

    def _refuse_half_a_pair(self, row: Row) -> None:
        if "text" in row.columns and self.settings.text_pair_column is None and not self.task.generates:
            own = fold(row.columns["text"])
            if other := row.find(*(name for pair in PAIRS if own in pair for name in pair)):
                raise UserError(
                    f"{row.place}: the model would see {row.columns['text']!r} without {other!r}. If the label depends "
                    f"on both, give --text_pair_column {shlex.quote(other)}. If not, give --text_pair_column ''."
                )

    def _refuse_a_row_as_header(self, row: Row, example: Example) -> None:
        has_sentence = any(" " in name for role, name in row.columns.items() if role != "label")
        is_named_so = example.label is not None and example.label == row.columns.get("label")
        if self.options.refuses_ambiguous_rows and not self.options.columns and is_named_so and has_sentence:
            raise UserError(
                f"{row.place}: {example.label!r} is both a label and its column's name, so the line that was taken for "
                f"the header looks like a row. If the file has no header, {NO_HEADER} Otherwise rename the column."
            )
