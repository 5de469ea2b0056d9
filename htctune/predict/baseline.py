"""What a fine-tuned model has to beat: a linear model on TF-IDF, which weighs a text's words by how rare they are."""

import heapq
import random
import warnings
from collections.abc import Iterable
from typing import Any

import regex
from scipy import sparse
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.svm import LinearSVC

from htctune.data.examples import Example
from htctune.data.words import WORD
from htctune.tasks.metrics.bootstrap import Metrics
from htctune.tasks.metrics.classes import LabelSets, OneLabel
from htctune.tasks.metrics.numbers import Numbers
from htctune.trainer.task_loss import Prediction

# These bound the time and the memory. Each class has a model of its own, so many classes leave room for fewer rows.
TEXT_CHARACTERS = 10_000
ALL_CHARACTERS, ROW_OVERHEAD, FEW_CLASSES = 20_000_000, 100, 20
MAX_WEIGHTS = 20_000_000


class Baseline:
    """Predicts one class, with a support vector machine that weighs all classes alike."""

    def __init__(self, rows: Iterable[tuple[Example, Any]], classes: int) -> None:
        """Trains on the examples and their labels, or on a random sample of them if they are too many."""
        sample = _sample(rows, ALL_CHARACTERS * (FEW_CLASSES / max(classes, FEW_CLASSES)) ** 0.5)
        texts, labels = zip(*sample, strict=True)
        self.rows = len(labels)
        self.tfidf = TfidfVectorizer(
            tokenizer=regex.compile(WORD).findall,
            token_pattern=None,
            sublinear_tf=True,
            max_features=MAX_WEIGHTS // max(classes, FEW_CLASSES),
        ).fit(text for row in texts for text in row)
        with warnings.catch_warnings(action="ignore"):  # that a class has few rows, or that a fit is not exact
            self._fit(self._features(texts), labels)

    def predict(self, examples: list[Example]) -> list[Prediction]:
        return self._predict(self._features(map(_texts_of, examples))) if examples else []

    def _fit(self, features: Any, labels: Any) -> None:
        has_choice = len(set(labels)) > 1  # a fold may hold all rows of one of two classes
        self.model = (_svm() if has_choice else DummyClassifier()).fit(features, labels)

    def _predict(self, features: Any) -> list[Prediction]:
        return [{"prediction": each} for each in self.model.predict(features).tolist()]

    def _features(self, texts: Iterable[tuple[str, ...]]) -> Any:
        """Gives the words of each text and, for a pair, how much the two share."""
        first, *second = map(self.tfidf.transform, zip(*texts, strict=True))
        shared = [sparse.csr_matrix(first.multiply(other).sum(axis=1)) for other in second]
        return sparse.hstack([first, *second, *shared], format="csr")


class LabelSetBaseline(Baseline):
    def _fit(self, features: Any, labels: Any) -> None:
        self.marks = MultiLabelBinarizer(sparse_output=True)
        # The empty name keeps a single label from being taken for one of two classes.
        self.model = OneVsRestClassifier(_svm()).fit(features, self.marks.fit([*labels, [""]]).transform(labels))

    def _predict(self, features: Any) -> list[Prediction]:
        found = self.marks.inverse_transform(self.model.predict(features))
        return [{"prediction": list(names), "score": [1.0] * len(names)} for names in found]


class NumberBaseline(Baseline):
    def _fit(self, features: Any, labels: Any) -> None:
        self.model = Ridge().fit(features, labels)


# By the task's metrics, which say what kind of thing a prediction is.
BASELINES: dict[type[Metrics], type[Baseline]] = {
    OneLabel: Baseline,
    LabelSets: LabelSetBaseline,
    Numbers: NumberBaseline,
}


def _svm() -> LinearSVC:
    return LinearSVC(class_weight="balanced", random_state=0)


def _texts_of(example: Example) -> tuple[str, ...]:
    return tuple(text[:TEXT_CHARACTERS] for text in (example.text, example.pair) if text is not None)


def _sample(rows: Iterable[tuple[Example, Any]], room: float) -> list[tuple[tuple[str, ...], Any]]:
    """Gives each row a random number, and keeps those with the highest that fit into `room` characters."""
    generator, kept = random.Random(0), list[Any]()
    for example, label in rows:
        size = ROW_OVERHEAD + sum(map(len, texts := _texts_of(example)))
        heapq.heappush(kept, (generator.random(), size, texts, label))
        room -= size
        while room < 0:
            room += heapq.heappop(kept)[1]
    return [(texts, label) for _, _, texts, label in kept]
