"""Reads a corpus once before any work is spent on it, to find its bad rows, its size and its columns."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from htctune.data.columns import fold
from htctune.data.corpus import Corpus, Item, question_columns
from htctune.data.examples import column_place
from htctune.data.remarks import Remarks
from htctune.data.rows import wrong_encoding
from htctune.data.trained import ANSWER_COLUMNS
from htctune.data.writers import as_cell
from htctune.errors import UserError

MAX_COLUMNS = 10_000
UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass
class Survey:
    rows: int = 0
    without_text: int = 0
    answered: int = 0
    characters: int = 0
    columns: list[str] = field(default_factory=list)  # in the order in which they first appear
    questions: list[list[str]] = field(default_factory=list)  # each set of columns that a text was read from
    used: list[str] = field(default_factory=list)  # those, and all others that the task has read
    remarks: list[str] = field(default_factory=list)

    def describe(self) -> str:
        texts = "; ".join(" and ".join(map(repr, names)) for names in self.questions)
        parts = [f"{self.rows:,} rows, with their text in {texts}"]
        parts += [f"{self.without_text:,} without a text"] if self.without_text else []
        parts += [f"{self.answered:,} with an answer to score"] if self.answered else []
        return "; ".join(parts)

    def kept_columns(self, wanted: list[str] | None) -> list[str]:
        if wanted is None:
            return [name for name in self.columns if not any(name in names for names in self.questions)]
        known = {fold(name): name for name in self.columns}
        if missing := [name for name in wanted if fold(name) not in known]:
            found = ", ".join(repr(name[:40]) for name in self.columns[:20])
            raise UserError(f"--keep_columns names {missing[0]!r}, but the input's columns are {found}.")
        return list(dict.fromkeys(name if name in self.columns else known[fold(name)] for name in wanted))


def survey_input(corpus: Corpus, encoder: Any, sample: Callable[[Corpus], Iterable[Item]] = iter) -> Survey:
    """A column may only happen to have the answers' name. So one that cannot be scored stops no prediction."""
    if {*ANSWER_COLUMNS, "answer_pattern"} & set(getattr(corpus.settings, "given", ())):
        survey = survey_of(corpus, encoder, sample(corpus))
        require_answers(corpus, survey)
        return survey
    try:
        return survey_of(corpus, encoder, sample(corpus))
    except UserError as error:
        corpus.reads_answers = False
        survey = survey_of(corpus, encoder, sample(corpus))
        survey.remarks.append(f"The input's own answers are not scored. {error}")
        return survey


def require_answers(corpus: Corpus, survey: Survey) -> None:
    if not survey.answered:
        layouts = [layout for layout in corpus.task.layouts(corpus.settings) if layout.keys() != {"text"}]
        wanted = (
            "; or ".join(" and ".join(map(repr, layout.values())) for layout in layouts) or "a prompt and an answer"
        )
        found = ", ".join(repr(name[:40]) for name in survey.columns[:20])
        raise UserError(f"{corpus.name} has no answers to score. Expected them in {wanted}. Its columns are {found}.")


def survey_of(corpus: Corpus, encoder: Any, items: Iterable[Item]) -> Survey:
    """`items` are the corpus's rows, or the first of them."""
    survey, remarks = Survey(), Remarks()
    columns: dict[str, None] = {}
    labels: Counter[str] = Counter()
    has_a_label, pattern, matched = False, corpus.settings.answer_pattern, 0
    for item in items:
        row, question = item.row, item.question
        survey.rows += 1
        columns |= dict.fromkeys(row.record)
        _check_cells(item, len(columns), corpus.settings)
        if row.cells and (names := question_columns(row)) not in survey.questions:
            survey.questions.append(names)
        remarks.see_columns([name for name in row.record if name not in row.others], [])
        if question:
            corpus.task.check_question(question, encoder)
            survey.characters += question.characters()
        if question and question.label and item.truth is not None:
            labels[question.label] += 1
        survey.without_text += question is None
        survey.answered += item.truth is not None
        has_a_label |= item.truth not in (None, [])
        if pattern and item.truth is not None:
            matched += (is_found := bool(re.search(pattern, item.truth)))
            if not is_found:
                row.remarks.append("--answer_pattern finds nothing in the right answer, so the row counts as wrong.")
        remarks.add(row.place, [*row.remarks, *(question.remarks if question else [])])
    if survey.rows == survey.without_text:
        raise UserError(f"{corpus.name} has no row with a text.")
    if pattern and survey.answered and not matched:
        raise UserError(f"--answer_pattern {pattern!r} finds nothing in any right answer of {corpus.name}. Correct it.")
    survey.answered *= has_a_label  # a column that is all empty is yet to be filled in
    survey.columns = list(columns)
    survey.used, survey.remarks = list(remarks.columns), remarks.summary()["remarks"]
    survey.remarks += corpus.task.check_labels(labels.elements(), "true")
    spellings: dict[str, str] = {}
    for name in survey.columns:
        if (first := spellings.setdefault(fold(name), name)) != name:
            survey.remarks.append(f"The columns {first!r} and {name!r} stay two. If they are one, spell them alike.")
    return survey


def _check_cells(item: Item, columns: int, settings: Any) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(f"{item.row.place}: the rows have over {MAX_COLUMNS:,} different columns. Remove some.")
    for name, cell in item.row.record.items():
        if UNDECODED.search(name + as_cell(cell)):
            raise wrong_encoding(column_place(item.row, name), settings.encoding)
