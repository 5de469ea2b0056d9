"""Predicts a corpus's rows in their order, one window at a time, and can stop and go on after any batch."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from htctune.data.corpus.items import Corpus, Item
from htctune.job.checkpoints.side_archive import SideArchive
from htctune.job.job import BaseJob
from htctune.log import duration, log
from htctune.predict.predictor import Predictor
from htctune.predict.saved_predictions import SavedPredictions
from htctune.trainer.task_loss import Prediction

# Rows are sorted by length within a window. Its size bounds the memory.
WINDOW_ROWS, WINDOW_CHARACTERS = 4096, 2_000_000
LOG_SECONDS = 60


class PredictionLoop:
    def __init__(self, predictor: Predictor, saver: BaseJob | SideArchive, total: int) -> None:
        self.predictor, self.saver, self.total = predictor, saver, total
        self.saved = SavedPredictions(saver.scratch, saver.resume_from, predictor.precision)
        self.first_row = self.reported = self.saved.rows
        self.began = self.logged = time.monotonic()

    def predicted(self, corpus: Corpus) -> Iterator[tuple[Item, Prediction]]:
        """Gives every row with its prediction, also from earlier starts. A row without a text has an empty one."""
        log.info(f"{'Resuming' if self.first_row else 'Starting'} from row {self.first_row:,} of {self.total:,}.")
        items = iter(corpus)
        for predictions in self.saved.windows():
            self.heed_signal()
            yield from zip(itertools.islice(items, len(predictions)), predictions, strict=True)
        self.began = time.monotonic()
        # A batch of long texts can outlast the grace period, so a signal is heeded before each token.
        with self.predictor.model.register_forward_pre_hook(self.heed_signal):
            while window := _next_window(items):
                self._predict(window)
                yield from zip(window, self.saved.finish_window(), strict=True)

    def _predict(self, window: list[Item]) -> None:
        task, pending = self.predictor.task, self.saved.pending
        examples = {index: item.example for index, item in enumerate(window) if item.example}
        encoded = dict(
            zip(examples, task.encode_inputs(list(examples.values()), self.predictor.tokenization), strict=True)
        )
        owners = [index for index, parts in encoded.items() for _ in parts]
        rows = [part for parts in encoded.values() for part in parts]
        found: dict[int, dict[int, Prediction]] = {index: {} for index in encoded}

        def join_if_whole(index: int) -> None:
            parts = encoded[index]
            if len(found[index]) == len(parts) and index not in pending:
                pending[index] = task.join(examples[index], parts, [each for _, each in sorted(found[index].items())])
                if any(part.get("is_truncated") for part in parts):
                    pending[index]["is_cut"] = True

        pending |= {index: {} for index in range(len(window)) if index not in examples}
        for index in encoded:  # a row may have no token at all
            join_if_whole(index)
        for batch in self.predictor.batches(rows, is_done=lambda row: owners[row] in pending):
            for row, prediction in batch.items():
                found[owners[row]][row] = prediction
                join_if_whole(owners[row])
            self._end_step()
        self._end_step()

    def heed_signal(self, *_: Any) -> None:
        if self.saver.stop_signal:
            self._end_step()

    def _end_step(self) -> None:
        done, now = self.saved.rows, time.monotonic()
        if done == self.reported and not self.saver.stop_signal:  # or a start could end before it has gained a row
            return
        self.reported = done
        seconds_left = (now - self.began) / max(done - self.first_row, 1) * (self.total - done)
        if now - self.logged > LOG_SECONDS:
            self.logged = now
            log.info(f"Row {done:,}/{self.total:,} ({done / self.total:.0%}), {duration(seconds_left)} left")
        self.saver.end_step(self.saved.save, done, seconds_left)


def _next_window(items: Iterator[Item]) -> list[Item]:
    window, characters = [], 0
    for item in items:
        window.append(item)
        characters += len(str(item.row.record))
        if len(window) == WINDOW_ROWS or characters >= WINDOW_CHARACTERS:
            break
    return window
