"""Reads the sample that a user has labelled, and refuses the slips that would bias an estimate."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

from htctune.cli.paper.predictions import Predictions, read_table, required_cell, warn
from htctune.cli.paper.spellings import as_id
from htctune.data.examples import Example
from htctune.data.rows import has_content
from htctune.errors import UserError

FEWEST_LABELS = 20  # of a group, below which the weight cannot be tuned
UNLIKELY = 1e-4


class Labelled(NamedTuple):
    place: str
    label: Any
    text: str


def read_sample(corpus: Predictions, path: Path, id_column: str, encoding: str) -> dict[str, Labelled]:
    """Returns the labelled rows by their id."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    rows = [row for row in read_table(path, id_column, encoding) if any(map(has_content, row.record.values()))]
    sample: dict[str, Labelled] = {}
    for row in rows:
        key, label = as_id(required_cell(row, id_column), row.place), corpus.label_of(row)
        if key in sample:
            raise UserError(f"{row.place}: the {id_column} {key!r} is also in {sample[key].place}. Keep one of them.")
        if label is not None and corpus.is_trained_on(row):
            raise trained_on(row.place)
        if label is not None:
            sample[key] = Labelled(row.place, label, _text_of(corpus.example_of(row)))
    labelled = sum(each.label != [] for each in sample.values())
    if not labelled or len(sample) < FEWEST_LABELS:
        raise UserError(f"{path} has {labelled} labelled row(s). An estimate needs at least {FEWEST_LABELS}.")
    _refuse_an_unfinished_end(list(sample.values()), labelled)
    if len(sample) < len(rows):
        warn(
            f"{len(rows) - len(sample):,} row(s) of {path} have no label. If you skipped the hard ones, that is a bias."
        )
    return sample


def trained_on(place: str) -> UserError:
    return UserError(f"{place}: the model has trained on this row, so the sample would hide its mistakes. Use --draw.")


class SampleTexts:
    """Notices a sample whose texts have come apart from their ids, as when one column of a spreadsheet is sorted."""

    def __init__(self, sample: dict[str, Labelled]) -> None:
        self.sample = sample
        self.is_in_corpus = {each.text: False for each in sample.values() if each.text}
        self.differing: list[Labelled] = []

    def see(self, key: str, example: Example) -> None:
        if (text := _text_of(example)) in self.is_in_corpus:
            self.is_in_corpus[text] = True
        if key in self.sample and self.sample[key].text != text:
            self.differing.append(self.sample[key])

    def refuse_mixed_up_ids(self, id_column: str) -> None:
        """A text that was only garbled in saving is nowhere in the corpus, and does no harm."""
        for each in self.differing:
            if self.is_in_corpus.get(each.text):
                raise UserError(
                    f"{each.place}: the corpus has this text under another {id_column}. Was it sorted alone?"
                )


def _refuse_an_unfinished_end(rows: list[Labelled], labelled: int) -> None:
    """With several labels, an empty cell means that none applies. But by chance, few of those come in a row."""
    end = len(list(itertools.takewhile(lambda row: row.label == [], reversed(rows))))
    if (1 - labelled / (len(rows) - end + 1)) ** end < UNLIKELY:
        raise UserError(
            f"{rows[-end].place}: the last {end:,} rows all have no label, which would count as 'none applies'. "
            "If you did not reach them, delete them. If you have sorted the file, shuffle it again."
        )


def _text_of(example: Example) -> str:
    return " ".join(example.as_text().casefold().split())
