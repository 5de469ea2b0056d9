"""Answers a corpus's rows in their order, one window at a time, and can stop and go on after any batch."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from htctune.data.corpus import Corpus, Item
from htctune.job.aside import Aside
from htctune.job.job import Job
from htctune.log import duration, log
from htctune.prediction.ledger import Ledger
from htctune.scores.scoring import Answer
from htctune.worker.predictor import Predictor

# Rows are sorted by length within a window. Its size bounds the memory.
WINDOW_ROWS, WINDOW_CHARACTERS = 4096, 2_000_000
LOG_SECONDS = 60


class Labeller:
    def __init__(self, predictor: Predictor, saver: Job | Aside, total: int) -> None:
        self.predictor, self.saver, self.total = predictor, saver, total
        self.ledger = Ledger(saver.scratch, saver.resume_from, predictor.precision)
        self.first_row = self.reported = self.ledger.rows
        self.began = self.logged = time.monotonic()

    def answered(self, corpus: Corpus) -> Iterator[tuple[Item, Answer]]:
        """Every row, also those that earlier starts have answered. One without a text has an empty answer."""
        log.info(f"{'Resuming' if self.first_row else 'Starting'} from row {self.first_row:,} of {self.total:,}.")
        items = iter(corpus)
        for answers in self.ledger.windows():
            self.heed_signal()
            yield from zip(itertools.islice(items, len(answers)), answers, strict=True)
        self.began = time.monotonic()
        # A batch of long answers can outlast the grace period, so a signal is heeded before each token.
        with self.predictor.model.register_forward_pre_hook(self.heed_signal):
            while window := _next_window(items):
                self._answer(window)
                yield from zip(window, self.ledger.finish_window(), strict=True)

    def _answer(self, window: list[Item]) -> None:
        encoder, pending = self.predictor.encoder, self.ledger.pending
        questions = {index: item.question for index, item in enumerate(window) if item.question}
        encoded = dict(zip(questions, encoder.task.encode_questions(list(questions.values()), encoder), strict=True))
        owners = [index for index, (parts, _) in encoded.items() for _ in parts]
        rows = [part for parts, _ in encoded.values() for part in parts]
        found: dict[int, dict[int, Answer]] = {index: {} for index in encoded}

        def join_if_whole(index: int) -> None:
            parts, is_cut = encoded[index]
            if len(found[index]) == len(parts) and index not in pending:
                answers = [answer for _, answer in sorted(found[index].items())]
                answer = encoder.task.joined(questions[index], parts, answers)
                pending[index] = answer | {"is_cut": True} if is_cut else answer

        pending |= {index: {} for index in range(len(window)) if index not in questions}
        for index in encoded:  # a row may have no token at all
            join_if_whole(index)
        for answers in self.predictor.answers(rows, is_done=lambda row: owners[row] in pending):
            for row, answer in answers.items():
                found[owners[row]][row] = answer
                join_if_whole(owners[row])
            self._end_step()
        self._end_step()

    def heed_signal(self, *_: Any) -> None:
        if self.saver.stop_signal:
            self._end_step()

    def _end_step(self) -> None:
        done, now = self.ledger.rows, time.monotonic()
        if done == self.reported and not self.saver.stop_signal:  # or a start could end before it has gained a row
            return
        self.reported = done
        seconds_left = (now - self.began) / max(done - self.first_row, 1) * (self.total - done)
        if now - self.logged > LOG_SECONDS:
            self.logged = now
            log.info(f"Row {done:,}/{self.total:,} ({done / self.total:.0%}), {duration(seconds_left)} left")
        self.saver.end_step(self.ledger.save, done, seconds_left)


def _next_window(items: Iterator[Item]) -> list[Item]:
    window, characters = [], 0
    for item in items:
        window.append(item)
        characters += len(str(item.row.record))
        if len(window) == WINDOW_ROWS or characters >= WINDOW_CHARACTERS:
            break
    return window
