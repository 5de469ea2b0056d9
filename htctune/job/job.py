"""What a script sees of its job: its settings, its folders, and checkpoints that survive an eviction."""

import json
import socket
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, TypeVar

from htctune.errors import UserError
from htctune.job.checkpoints.saver import Checkpoints, Save
from htctune.job.machine import ranks
from htctune.job.process import Process
from htctune.job.run import Run
from htctune.log import log
from htctune.secrets import load_env_file
from htctune.settings import JobSettings
from htctune.storage.migrations import NEW_RUN, Rules
from htctune.storage.record import to_json

S = TypeVar("S", bound=JobSettings)


class BaseJob(Process, Generic[S]):
    """All of `htctune.Job` that needs no Trainer."""

    checkpoints: Checkpoints  # from `begin` on

    def __init__(self, read_settings: Callable[[list[str]], S]) -> None:
        super().__init__()
        self.scratch = Path()
        self.resume_from: Path | None = None  # the unpacked checkpoint
        self.step = 0  # how many steps the run has taken, in all its starts
        self.pause_at_step: float | None = None  # unless the run has had that pause
        self.rules = NEW_RUN
        load_env_file()
        self.settings = read_settings(sys.argv[1:])
        self.run = Run(self.settings)
        self.note_arrivals()
        log.info(f"Run {self.settings.run} on {socket.gethostname()}, with checkpoints in {self.run.store.folder}.")

    @property
    def results(self) -> Path:
        """The run's folder, results/RUN. What is saved there comes home."""
        self.run.results.mkdir(parents=True, exist_ok=True)
        return self.run.results

    def begin(self, identity: dict[str, Any]) -> None:
        """Takes the run over, unless `identity`, all that shapes the result, differs from that of its checkpoints."""

        def begin_on_main() -> tuple[Path | None, Path, int, Rules, float | None]:
            settings = asdict(self.settings)
            settings |= settings.pop("trainer", {})
            resume_from = self.run.begin(json.loads(to_json(identity)), settings)
            return resume_from, self.run.scratch, self.run.start.from_step, self.run.rules(), self.run.pause_at_step

        self.resume_from, self.scratch, self.step, self.rules, self.pause_at_step = ranks.on_main(begin_on_main)
        self.checkpoints = Checkpoints(self, self.scratch, self.step)
        self.has_begun = True

    def once(self, make: Callable[[Path], None], unaffected_by: Collection[str] = ()) -> Path:
        """Returns a folder that `make` fills with prepared data. Later starts reuse it if making it took long.

        On staging, so do the runs of the same sweep whose identities differ only in the names of `unaffected_by`.
        """
        self._require_begin("once")
        return ranks.on_main(lambda: self.run.once(make, unaffected_by))

    def note(self, data: dict[str, Any]) -> None:
        """Describes the data in run.json."""
        self._require_begin("note")
        if ranks.is_main():
            self.run.note_data(data)

    def end_step(
        self, save: Callable[[Path], object], step: int | None = None, seconds_left: float | None = None
    ) -> None:
        """Counts a step of a script without a Trainer, and calls `save(folder)` if the clock or a signal says so.

        After a signal, this ends the process. The next start finds what was saved in `resume_from`.
        A script that counts in another way, such as by rows, gives the `step` that it has reached.
        """
        self._require_begin("end_step")
        if self.pause_at_step and self.pause_at_step < 1:
            raise UserError("Only a Trainer knows its steps in advance, which a pause at a fraction of the run needs.")
        self.defers_signals = True
        self.step = self.step + 1 if step is None else step
        if ranks.is_main():
            self.run.open()
            self.run.reached(self.step, seconds_left)
        stop_signal, is_timed = self.checkpoints.poll()
        if stop_signal:
            self.checkpoints.save_and_stop(self.step, _to_folder(save), stop_signal)
        if self.pause_at_step and self.step >= self.pause_at_step:
            self.checkpoints.save_and_pause(self.step, _to_folder(save))
        if is_timed:
            self.checkpoints.save_and_go_on(self.step, _to_folder(save), is_timed)

    def finish(self, save: Callable[[Path], object] | None = None, metrics: dict[str, float] | None = None) -> None:
        """Marks the run as finished. With `save`, a last checkpoint lets a later start skip all the steps."""
        self._require_begin("finish")
        self.defers_signals = True
        if ranks.is_main():
            self.run.open()
        if save and self.step:
            self.checkpoints.save_unless_stored(self.step, _to_folder(save))
        self.cleanup.close()
        if ranks.is_main():
            self.run.finish(metrics)
        self.defers_signals = False

    def _require_begin(self, method: str) -> None:
        if not self.has_begun:
            raise UserError(f"job.{method} was called before job.begin. See docs/own-script.md.")


def _to_folder(save: Callable[[Path], object]) -> Save:
    def write(folder: Path, _: bool) -> None:
        save(folder)

    return write
