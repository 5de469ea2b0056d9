"""Reads a corpus once before any work is spent on it, to find its bad rows, its size and its columns."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from htctune.data.columns import chosen_columns, fold
from htctune.data.corpus.items import Corpus, Item, text_columns
from htctune.data.formats.writers import require_writable
from htctune.data.labels.missing import Numbers, refuse_marks
from htctune.data.remarks import Remarks
from htctune.data.tokenization import Tokenization
from htctune.data.unknown_tokens import TextSample
from htctune.errors import UserError
from htctune.settings.prediction import LABEL_COLUMNS, PredictionSettings


@dataclass
class Survey:
    rows: int = 0
    without_text: int = 0
    labelled: int = 0
    trained_on: int = 0  # of those
    can_read_labels: bool = True
    columns: list[str] = field(default_factory=list)  # in the order in which they first appear
    questions: list[list[str]] = field(default_factory=list)  # each set of columns that a text was read from
    used: list[str] = field(default_factory=list)  # those, and all others that the task has read
    remarks: list[str] = field(default_factory=list)

    def describe(self) -> str:
        texts = "; ".join(" and ".join(map(repr, names)) for names in self.questions)
        parts = [f"{self.rows:,} rows, with their text in {texts}"]
        parts += [f"{self.without_text:,} without a text"] if self.without_text else []
        parts += [f"{self.labelled:,} with a label to score"] if self.labelled else []
        return "; ".join(parts)

    def kept_columns(self, wanted: list[str] | None) -> list[str]:
        if wanted is None:
            return [name for name in self.columns if not any(name in names for names in self.questions)]
        return chosen_columns(wanted, self.columns)


def survey_input(
    corpus: Corpus, tokenization: Tokenization, sample: Callable[[Corpus], Iterable[Item]] = iter
) -> Survey:
    """Surveys the input of predict.py. Labels that cannot be scored stop nothing, unless the user named them."""
    settings = corpus.settings
    given = settings.given if isinstance(settings, PredictionSettings) and not settings.is_shard else ()
    if {*LABEL_COLUMNS, "answer_pattern"} & set(given):
        survey = survey_of(corpus, tokenization, sample(corpus))
        require_labels(corpus, survey)
        return survey
    try:
        return survey_of(corpus, tokenization, sample(corpus))
    except UserError as error:
        corpus.reads_labels = False
        survey = survey_of(corpus, tokenization, sample(corpus))
        survey.can_read_labels = False
        survey.remarks.append(f"The input's own labels are not scored. {error}")
        return survey


def require_labels(corpus: Corpus, survey: Survey) -> None:
    if not survey.labelled:
        layouts = [layout for layout in corpus.task.columns() if layout.keys() != {"text"}]
        wanted = (
            "; or ".join(" and ".join(map(repr, layout.values())) for layout in layouts) or "a prompt and a completion"
        )
        found = ", ".join(repr(name[:40]) for name in survey.columns[:20])
        raise UserError(f"{corpus.name} has no labels to score. Expected them in {wanted}. Its columns are {found}.")


def survey_of(corpus: Corpus, tokenization: Tokenization, items: Iterable[Item]) -> Survey:
    """Checks and counts `items`, which are the corpus's rows or the first of them."""
    survey, remarks = Survey(), Remarks()
    columns: dict[str, None] = {}
    labels: Counter[str] = Counter()
    texts, numbers = TextSample(), Numbers(dict.fromkeys(corpus.label_range, "The training data"))
    has_a_label, pattern, matched = False, corpus.settings.answer_pattern, 0
    for item in items:
        row, example = item.row, item.example
        survey.rows += 1
        columns |= dict.fromkeys(row.record)
        require_writable(row, len(columns))
        if row.cells and (names := text_columns(row)) not in survey.questions:
            survey.questions.append(names)
        remarks.see_columns([name for name in row.record if name not in row.others], [])
        if example:
            corpus.task.check_input(example, tokenization)
            texts.see(replace(example, completion=""))
        if isinstance(item.label, int | float):
            numbers.see(item.label, row.place)
        if example and example.label and item.label is not None:
            labels[example.label] += 1
        survey.without_text += example is None
        survey.labelled += item.label is not None
        survey.trained_on += item.is_trained_on
        has_a_label |= item.label is not None and (not isinstance(item.label, list) or bool(example and example.labels))
        if pattern and item.label is not None:
            matched += (is_found := bool(re.search(pattern, item.label)))
            if not is_found:
                row.remarks.append("--answer_pattern finds nothing in the true completion, so the row counts as wrong.")
        remarks.add(row.place, [*row.remarks, *(example.remarks if example else [])])
    if survey.rows == survey.without_text:
        raise UserError(f"{corpus.name} has no row with a text.")
    if pattern and survey.labelled and not matched:
        raise UserError(
            f"--answer_pattern {pattern!r} finds nothing in any true completion of {corpus.name}. Correct it."
        )
    survey.labelled *= has_a_label  # a column that is all empty is yet to be filled in
    survey.columns = list(columns)
    survey.used, survey.remarks = list(remarks.columns), remarks.summary()["remarks"]
    corpus.task.check_labels(labels.elements())
    settings = corpus.settings
    is_shard = isinstance(settings, PredictionSettings) and settings.is_shard  # whose whole corpus has passed
    if tokenization.rules.refuses_doubtful_data and not is_shard:
        survey.remarks += texts.require_readable(corpus.name, corpus.task, tokenization)
        refuse_marks(numbers.stray_codes() if "missing_values" in corpus.task.own_settings else {}, settings)
    survey.remarks += _on_training(corpus, survey)
    spellings: dict[str, str] = {}
    for name in survey.columns:
        if (first := spellings.setdefault(fold(name), name)) != name:
            survey.remarks.append(f"The columns {first!r} and {name!r} stay two. If they are one, spell them alike.")
    return survey


def _on_training(corpus: Corpus, survey: Survey) -> Iterator[str]:
    if survey.labelled and survey.trained_on:
        fate = "so they are left out of the scores" if survey.trained_on < survey.labelled else "so there is no score"
        yield f"{survey.trained_on:,} of the {survey.labelled:,} labelled rows have a text that is trained on, {fate}."
    if survey.labelled and not corpus.trained.is_complete:
        yield (
            "The model lacks checksums of some or all of its training texts, so the kit cannot tell whether it has "
            "trained on these rows. If it has, the scores are too high."
        )
