"""Reads and checks the test data, which is held back from all that steers the training."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from htctune.data import split
from htctune.data.columns import fold
from htctune.data.corpus import Corpus, Item
from htctune.data.encoder import Encoder
from htctune.data.examples import group_in
from htctune.data.hub_datasets import load_splits
from htctune.data.prepare import Data
from htctune.data.rows import Row
from htctune.data.sources import DataSource
from htctune.data.survey import Survey, require_answers, survey_of
from htctune.data.validation import is_sample
from htctune.errors import UserError
from htctune.settings import Settings

WHERE_SEEN = {"train": "is also trained on, which flatters the scores", "validation": "is also in the validation data"}


@dataclass
class HeldBack:
    corpus: Corpus
    survey: Survey
    pin: str | None
    seen: dict[str, int]  # how many of its rows are also_in_train and also_in_validation


def read_held_back(
    settings: Settings,
    source: DataSource,
    encoder: Encoder,
    data: Data,
    sample: Callable[[Iterable[Item]], Iterable[Item]] | None = None,
) -> HeldBack:
    """With `sample`, only the rows that it lets through are read, and `data` may be a sample too."""
    task, keys, ungrouped = encoder.task, bytearray(), 0
    if task.scoring is None:
        raise UserError(f"--task {settings.task} has no `scoring`, so it cannot be tested. See docs/changing.md.")
    corpus = Corpus(settings.test_file or f"the split {settings.test_split}", settings, task, source.test_files)
    if settings.test_split:
        corpus.split = load_splits(settings, source, streaming=bool(sample))["test"]
    may_lack_labels = sample and (settings.dataset_name or data.summary.get("is_partly_read"))
    if task.has_classes and not may_lack_labels:
        corpus.labels = task.label_collector.known(data.labels, "test")

    def noting_keys() -> Iterator[Item]:
        nonlocal ungrouped
        for item in sample(corpus) if sample else corpus:
            if item.question and item.truth is not None:
                item.question.group = _group_of(item.row, settings)
                ungrouped += not item.question.group
                keys.extend(split.keys_of(item.question))
            yield item

    survey = survey_of(corpus, encoder, noting_keys())
    require_answers(corpus, survey)
    if unanswered := survey.rows - survey.without_text - survey.answered:
        survey.remarks.append(f"{unanswered:,} test row(s) have no answer, and are not scored.")
    own = split.read_keys(bytes(keys))
    seen = {role: split.count_overlap(others, own) for role, others in data.keys.items()}
    at_least = "At least " if is_sample(data.summary, settings) else ""
    for role in filter(seen.get, seen):
        survey.remarks.append(f"{at_least}{seen[role]:,} test row(s) have a text that {WHERE_SEEN[role]}.")
    if settings.group_column and (shared := split.count_overlap(data.keys["train"], own, split.GROUP)):
        survey.remarks.append(f"{at_least}{shared:,} test row(s) are of a group that {WHERE_SEEN['train']}.")
    if settings.group_column and ungrouped:
        survey.remarks.append(
            f"{ungrouped:,} test row(s) have no {settings.group_column!r}, so their groups may be trained on too."
        )
    return HeldBack(corpus, survey, source.test_pin, {f"also_in_{role}": count for role, count in seen.items()})


def _group_of(row: Row, settings: Settings) -> str:
    cells = (cell for name, cell in row.record.items() if fold(name) == fold(settings.group_column or ""))
    return group_in(next(cells, None), row.place, settings.encoding) if settings.group_column else ""
