"""Writes each row with its prediction, scores those that came with a label, and says what came of it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from htctune.data.corpus.items import Corpus, Item
from htctune.data.corpus.survey import Survey
from htctune.data.formats.writers import Record, arrow_schema, column_types, write_records
from htctune.errors import UserError
from htctune.log import log
from htctune.tasks.metrics.scoring import Scoring, describe, save_row
from htctune.tasks.task import Task
from htctune.trainer.task_loss import Prediction

TRAINED_ON, TRUNCATED = "trained_on", "truncated"


class Output:
    def __init__(
        self, task: Task, corpus: Corpus, survey: Survey, kept: list[str], marks_trained: bool = False
    ) -> None:
        self.corpus, self.survey = corpus, survey
        self.added = task.prediction_types() | {TRUNCATED: "bool"} | ({TRAINED_ON: "bool"} if marks_trained else {})
        self.names = {name: _free_name(name, self.added, kept) for name in kept}  # in the input, and in the output
        for name, new_name in self.names.items():
            if name != new_name:
                log.warning(f"The input has a column {name!r} of its own, which comes out as {new_name!r}.")
        labels = list(corpus.labels.seen) if corpus.labels else []
        self.scoring = Scoring(task.metrics, labels, corpus.settings) if survey.labelled else None
        self.to_score: IO[str] | None = None  # a shard's labelled rows go to this file, and are not scored here
        self.counts: Counter[str] = Counter()

    def write(self, path: Path, predicted: Iterable[tuple[Item, Prediction]]) -> None:
        schema = self._schema() if path.suffix == ".parquet" else None
        write_records(path, self._records(predicted), [*self.names.values(), *self.added], schema)
        if self.counts["rows"] != self.survey.rows:
            raise UserError(f"{self.corpus.name} has changed while it was being read. Put it back as it was.")

    def summary(
        self, max_length: int, new_tokens: int, heed_signal: Callable[[], None] = lambda: None
    ) -> dict[str, Any]:
        """Logs the scores, and returns them for run.json."""
        survey, cut, unfinished = self.survey, self.counts["is_cut"], self.counts["is_unfinished"]
        tell = log.warning if cut else log.info
        tell(f"{cut:,} of {survey.rows:,} rows were cut short to fit {max_length} tokens.")
        if unfinished:
            log.warning(
                f"{unfinished:,} generated text(s) had not ended after {new_tokens} tokens. See --max_new_tokens."
            )
        summary: dict[str, Any] = {"rows": survey.rows, "without_text": survey.without_text, "scored": 0}
        summary |= {"truncated": cut, "unfinished": unfinished}
        summary |= self.scoring.summary(heed_signal) if self.scoring else {}
        for line in describe(summary):
            log.info(line)
        for warning in summary.get("warnings", []):
            log.warning(warning)
        return summary | {"remarks": survey.remarks + summary.get("warnings", [])}

    def _records(self, predicted: Iterable[tuple[Item, Prediction]]) -> Iterator[Record]:
        for item, prediction in predicted:
            self.counts.update(["rows", *prediction.keys() & {"is_cut", "is_unfinished"}])
            if item.example and item.label is not None:
                if self.to_score:
                    save_row(self.to_score, item.label, prediction, item.example, item.is_trained_on)
                elif self.scoring:
                    self.scoring.add(item.label, prediction, item.example, item.is_trained_on)
            prediction = prediction | {TRAINED_ON: item.is_trained_on, TRUNCATED: "is_cut" in prediction}
            kept = {new_name: item.row.record.get(name) for name, new_name in self.names.items()}
            yield kept | {name: prediction.get(name) for name in self.added}

    def _schema(self) -> Any:
        import pyarrow as pa

        types = column_types(self.corpus.files, (item.row.record for item in self.corpus), list(self.names))
        return pa.schema([*((self.names[name], kind) for name, kind in types.items()), *arrow_schema(self.added)])


def _free_name(name: str, added: Iterable[str], kept: list[str]) -> str:
    new_name = name
    while new_name in added or (new_name != name and new_name in kept):
        new_name = f"input_{new_name}"
    return new_name
