"""Reads and checks the test data, which has no part in anything that steers the training."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from htctune.data.corpus.items import Corpus, Item
from htctune.data.corpus.survey import Survey, require_labels, survey_of
from htctune.data.formats.hub_datasets import load_splits
from htctune.data.preparation import Data
from htctune.data.sources import DataSource
from htctune.data.splits import hold_out
from htctune.data.splits.validation import is_sample
from htctune.data.task_format import TaskFormat
from htctune.data.tokenization import Tokenization


@dataclass
class TestSet:
    corpus: Corpus
    survey: Survey
    pin: str | None
    seen: dict[str, int]  # how many of its rows are also_in_train and also_in_validation


def read_test_set(
    source: DataSource,
    task: TaskFormat,
    tokenization: Tokenization,
    data: Data,
    sample: Callable[[Iterable[Item]], Iterable[Item]] | None = None,
) -> TestSet:
    """Reads all test rows once. With `sample`, it reads only those that it lets through, and `data` is a sample too."""
    settings, keys, ungrouped = task.settings, bytearray(), 0
    corpus = Corpus(settings.test_file or f"the split {settings.test_split}", task, source.test_files)
    corpus.trained, corpus.label_range = data.trained, data.summary.get("range", ())
    if settings.test_split:
        corpus.split = load_splits(settings, source, streaming=bool(sample))["test"]
    may_lack_labels = sample and (settings.dataset_name or data.summary.get("is_partly_read"))
    if task.label_collector and not may_lack_labels:
        corpus.labels = task.label_collector.known(data.labels, "test")

    def noting_keys() -> Iterator[Item]:
        nonlocal ungrouped
        for item in sample(corpus) if sample else corpus:
            if item.example and item.label is not None:
                ungrouped += not item.example.group
                keys.extend(hold_out.keys_of(item.example))
            yield item

    survey = survey_of(corpus, tokenization, noting_keys())
    require_labels(corpus, survey)
    if unlabelled := survey.rows - survey.without_text - survey.labelled:
        survey.remarks.append(f"{unlabelled:,} test row(s) have no label, and are not scored.")
    own = hold_out.read_keys(bytes(keys))
    seen = {role: hold_out.count_overlap(others, own) for role, others in data.keys.items()}
    at_least = "At least " if is_sample(data.summary, settings) else ""
    if shared := seen.get("validation"):
        survey.remarks.append(f"{at_least}{shared:,} test row(s) have a text that is also in the validation data.")
    if settings.group_column and (shared := hold_out.count_overlap(data.keys["train"], own, hold_out.GROUP)):
        survey.remarks.append(
            f"{at_least}{shared:,} test row(s) are of a group that is also trained on, which flatters the scores."
        )
    if settings.group_column and ungrouped:
        survey.remarks.append(
            f"{ungrouped:,} test row(s) have no {settings.group_column!r}, so their groups may be trained on too."
        )
    return TestSet(corpus, survey, source.test_pin, {f"also_in_{role}": count for role, count in seen.items()})
