"""Writes each row with its answer, scores those that came with the right one, and says what came of it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from htctune.data.corpus import Corpus, Item
from htctune.data.survey import Survey
from htctune.data.writers import Record, arrow_schema, column_types, write_records
from htctune.errors import UserError
from htctune.log import log, score
from htctune.scores.scoring import Answer


class Output:
    def __init__(self, corpus: Corpus, survey: Survey, kept: list[str]) -> None:
        self.corpus, self.survey, self.added = corpus, survey, corpus.task.answer_types
        self.names = {name: _free_name(name, self.added, kept) for name in kept}  # in the input, and in the output
        for name, new_name in self.names.items():
            if name != new_name:
                log.warning(f"The input has a column {name!r} of its own, which comes out as {new_name!r}.")
        require_libraries(corpus, survey)
        labels = list(corpus.labels.seen) if corpus.labels else []
        self.scoring = corpus.task.scoring(labels, corpus.settings) if survey.answered else None
        self.counts: Counter[str] = Counter()

    def write(self, path: Path, answered: Iterable[tuple[Item, Answer]]) -> None:
        schema = self._schema() if path.suffix == ".parquet" else None
        write_records(path, self._records(answered), [*self.names.values(), *self.added], schema)
        if self.counts["rows"] != self.survey.rows:
            raise UserError(f"{self.corpus.name} has changed while it was being read. Put it back as it was.")

    def summary(
        self, max_length: int, new_tokens: int, heed_signal: Callable[[], None] = lambda: None
    ) -> dict[str, Any]:
        """For run.json."""
        survey, cut, unfinished = self.survey, self.counts["is_cut"], self.counts["is_unfinished"]
        tell = log.warning if cut else log.info
        tell(f"{cut:,} of {survey.rows:,} rows were cut short to fit {max_length} tokens.")
        if unfinished:
            log.warning(f"{unfinished:,} answer(s) had not ended after {new_tokens} tokens. See --max_new_tokens.")
        summary = {"rows": survey.rows, "without_text": survey.without_text, "scored": survey.answered}
        summary |= {"truncated": cut, "unfinished": unfinished}
        scores = self.scoring.summary(heed_signal) if self.scoring else {}
        for line in _describe(scores):
            log.info(line)
        doubts = list(_doubts(scores.get("metrics", {})))
        for doubt in doubts:
            log.warning(doubt)
        return summary | {"remarks": survey.remarks + doubts} | scores

    def _records(self, answered: Iterable[tuple[Item, Answer]]) -> Iterator[Record]:
        for item, answer in answered:
            self.counts.update(["rows", *answer.keys() & {"is_cut", "is_unfinished"}])
            if self.scoring and item.question and item.truth is not None:
                self.scoring.add(item.truth, answer, item.row.place, item.question.as_text())
            kept = {new_name: item.row.record.get(name) for name, new_name in self.names.items()}
            yield kept | {name: answer.get(name) for name in self.added}

    def _schema(self) -> Any:
        import pyarrow as pa

        types = column_types(self.corpus.files, (item.row.record for item in self.corpus), list(self.names))
        return pa.schema([*((self.names[name], kind) for name, kind in types.items()), *arrow_schema(self.added)])


def require_libraries(corpus: Corpus, survey: Survey) -> None:
    if survey.answered and (missing := [name for name in corpus.task.scoring.modules if not find_spec(name)]):
        raise UserError(f"The scores need {missing[0]}. Build the image again, or run `make install`.")


def _free_name(name: str, added: Iterable[str], kept: list[str]) -> str:
    new_name = name
    while new_name in added or (new_name != name and new_name in kept):
        new_name = f"input_{new_name}"
    return new_name


def _doubts(metrics: dict[str, float]) -> Iterator[str]:
    if names := [name for name in metrics if metrics.get(f"{name}_low", 0) == metrics.get(f"{name}_high")]:
        yield f"The interval of {' and '.join(names)} has no width. That shows too few rows, and not certainty."


def _describe(scores: dict[str, Any]) -> Iterator[str]:
    metrics, baseline = scores.get("metrics", {}), scores.get("baseline", {})
    for name in (name for name in metrics if f"{name}_low" in metrics):
        value, low, high = (score(metrics[name + ending]) for ending in ("", "_low", "_high"))
        always = baseline.get(name.removeprefix("test_"))
        comparison = "" if always is None else f". Always guessing {baseline['always']!r} gives {score(always)}"
        yield f"{name} {value} (95% interval: {low} to {high}){comparison}."
