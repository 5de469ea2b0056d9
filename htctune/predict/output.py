"""Writes each row with its prediction, scores those that came with a label, and says what came of it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from htctune.data.corpus.items import Corpus, Item
from htctune.data.corpus.survey import Survey
from htctune.data.formats.writers import Record, arrow_schema, column_types
from htctune.errors import UserError
from htctune.log import log
from htctune.predict.table import Table
from htctune.tasks.metrics.scoring import Scoring, describe, save_row
from htctune.tasks.task import Task
from htctune.trainer.task_loss import Prediction

TRAINED_ON, TRUNCATED = "trained_on", "truncated"
OF_A_MODEL = {TRUNCATED: "bool"}  # the column that every model adds, beside those of its task


class Output:
    def __init__(
        self, corpus: Corpus, survey: Survey, kept: list[str], added: dict[str, str], is_test: bool = False
    ) -> None:
        """`added` has the Arrow type of each column that follows the `kept` ones."""
        task = corpus.task
        assert isinstance(task, Task)
        self.corpus, self.survey = corpus, survey
        self.added = added | ({TRAINED_ON: "bool"} if is_test and survey.trained_on else {})
        self.table = Table(kept, list(self.added))
        labels = list(corpus.labels.seen) if corpus.labels else []
        self.scoring = Scoring(task.metrics, labels, corpus.settings) if survey.labelled else None
        self.to_score: IO[str] | None = None  # a shard's labelled rows go to this file, and are not scored here
        self.counts: Counter[str] = Counter()

    def write(self, path: Path, predicted: Iterable[tuple[Item, Prediction]]) -> None:
        self.table.write(path, self._rows(predicted), self._types() if path.suffix == ".parquet" else None)
        if self.counts["rows"] != self.survey.rows:
            raise UserError(f"{self.corpus.name} has changed while it was being read. Put it back as it was.")

    def scores(self, heed_signal: Callable[[], None]) -> dict[str, Any]:
        return self.scoring.summary(heed_signal) if self.scoring else {}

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
        summary |= self.scores(heed_signal)
        for line in describe(summary):
            log.info(line)
        for warning in summary.get("warnings", []):
            log.warning(warning)
        return summary | {"remarks": survey.remarks + summary.get("warnings", [])}

    def _rows(self, predicted: Iterable[tuple[Item, Prediction]]) -> Iterator[tuple[Record, Prediction]]:
        for item, prediction in predicted:
            self.counts.update(["rows", *prediction.keys() & {"is_cut", "is_unfinished"}])
            if item.example and item.label is not None:
                if self.to_score:
                    save_row(self.to_score, item.label, prediction, item.example, item.is_trained_on)
                elif self.scoring:
                    self.scoring.add(item.label, prediction, item.example, item.is_trained_on)
            yield item.record, prediction | {TRAINED_ON: item.is_trained_on, TRUNCATED: "is_cut" in prediction}

    def _types(self) -> list[Any]:
        kept = column_types(self.corpus.files, (item.record for item in self.corpus), list(self.table.names))
        return [*kept.values(), *arrow_schema(self.added).types]
