"""The steps of `job.map`. They are those of predict.py, with the user's function in place of a model."""

import importlib.util
import itertools
import json
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from htctune.data.corpus.input_files import find_input
from htctune.data.corpus.map_input import MapInput
from htctune.data.formats.writers import Record, column_types
from htctune.data.rows import Row
from htctune.errors import Failure, UserError
from htctune.job.job import BaseJob
from htctune.job.machine import slot
from htctune.job.named_files import checksums_of_named
from htctune.log import log
from htctune.predict.function import Function
from htctune.predict.loop import PredictionLoop, finish_predictions
from htctune.predict.saved_answers import Answer
from htctune.predict.table import Table
from htctune.settings.flags import without_flags
from htctune.settings.mapping import MapSettings
from htctune.storage.store import PREDICTIONS

SECONDS_FOR_LAST_BATCH = 20  # after a signal
NOTES = "map.json"  # in a checkpoint: what a later start has to match


class Mapping:
    """Is made when the job starts, so that a wrong path shows before the script loads its model."""

    def __init__(self, job: BaseJob[MapSettings]) -> None:
        self.job, self.settings, self.began = job, job.settings, slot.began()
        self.script, self.flags = Path(sys.argv[0]), without_flags(sys.argv[1:], ["input_file"])
        self.input = MapInput(job.settings, find_input(job.settings))
        needs_arrow = self.settings.output_format == "parquet" or self.input.is_parquet
        if needs_arrow and not importlib.util.find_spec("pyarrow"):
            raise UserError("Parquet needs the package pyarrow. Add it to requirements-extra.txt.")

    def identity(self) -> dict[str, Any]:
        return self.settings.identity(self.flags) | self.input.pins()

    def run(self, answer: Callable[..., Any], batch_size: int, sort_by: Callable[[Record], Any] | None) -> None:
        job, rows = self.job, self.input
        if hasattr(self, "loop"):
            raise UserError("A script can call job.map only once. Give the second function a run of its own.")
        self.named = checksums_of_named(self.script, self.flags)
        notes = json.loads((job.resume_from / NOTES).read_bytes()) if job.resume_from else {}
        self._refuse_changes(notes.get("files", {}))
        rows.scratch = job.scratch
        self.survey = survey = rows.survey(rows)
        kept = survey.kept_columns(self.settings.keep_columns)
        log.info(f"Input: {rows.describe(survey)}.")
        for remark in survey.remarks:
            log.warning(remark)
        job.run.note_max_steps(survey.rows)

        self.function = Function(
            answer, batch_size, sort_by, lambda row: rows.for_function(row, survey.columns), notes.get("keys")
        )
        self.loop = PredictionLoop[Row](self.function, job, survey.rows, self._note)
        job.after_signal = self._cut_batch_short
        try:
            job.run.deliver(lambda folder: self._write(folder / self.settings.output_name(), kept), kind=PREDICTIONS)
        except Failure:
            if self.loop.saved.rows and not job.run.is_superseded():
                job.checkpoints.save_unless_stored(self.loop.saved.rows, lambda folder, _: self.loop.save(folder))
            raise
        finish_predictions(job, self.loop, {"rows": survey.rows, "keys": self.function.keys, "remarks": survey.remarks})

    def _write(self, path: Path, kept: list[str]) -> None:
        answered = self._answered()
        answered = itertools.chain([next(answered)], answered)  # which tells the keys
        table, types = Table(kept, self.function.keys or []), None
        if path.suffix == ".parquet":  # whose types follow from all the answers
            added = column_types([], (answer for _, answer in answered), table.added)
            deque(answered, maxlen=0)  # if the answers have no keys, `column_types` has read none of them
            own = column_types(self.input.tables, (row.record for row in self.input), kept)
            types, answered = [*own.values(), *added.values()], self._answered()
        table.write(path, answered, types)

    def _answered(self) -> Iterator[tuple[Record, Answer]]:
        yield from ((row.record, answer) for row, answer in self.loop.predicted(self.input))
        if self.loop.saved.rows != self.survey.rows:
            raise UserError(f"{self.input.name} has changed while it was being read. Put it back as it was.")

    def _note(self, checkpoint: Path) -> None:
        (checkpoint / NOTES).write_text(json.dumps({"keys": self.function.keys, "files": self._named_inputs()}))

    def _named_inputs(self) -> dict[str, str]:
        """Returns the checksums of the files that the flags name, but not of those that the script writes."""
        named = self.named.items()
        return {str(path): checksum for path, checksum in named if path.exists() and path.stat().st_ctime < self.began}

    def _refuse_changes(self, before: dict[str, str]) -> None:
        """A script may be mended between starts. But once it has finished, no row would get the new one's answer."""
        run = self.job.run
        changed = [name for name, now in self._named_inputs().items() if before.get(name, now) != now]
        if run.was_finished and run.record.starts[-1].script != run.start.script:
            changed.append(f"The code of {self.script.name}")
        if changed:
            raise UserError(
                f"{changed[0]} has changed since {run.record.run} answered its rows. "
                "Put it back as it was, choose a new run name, or add --start_over."
            )

    def _cut_batch_short(self) -> None:
        """A batch can outlast the grace period. Then the job saves without it."""

        def leave(*_: object) -> None:
            if self.function.is_running:
                self.function.is_running = False
                self.loop.heed_signal()

        signal.signal(signal.SIGALRM, leave)
        signal.setitimer(signal.ITIMER_REAL, SECONDS_FOR_LAST_BATCH, 1)
