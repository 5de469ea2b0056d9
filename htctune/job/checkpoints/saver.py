"""Saves in all of a job's processes at the same step, when the clock or a signal says so."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from htctune.errors import EXIT_CHECKPOINT, MachineError, kinds_of
from htctune.job.checkpoints.publisher import Publisher
from htctune.job.machine import ranks
from htctune.job.process import TIME_IS_UP, Process
from htctune.log import log
from htctune.storage.archive import Writer

# Fills a checkpoint's folder. Told that no step will follow, it may return members to be written from memory.
Save = Callable[[Path, bool], dict[str, Writer] | None]


class Checkpoints:
    """Every process must call each method at the same step, since they wait for each other."""

    def __init__(self, process: Process, scratch: Path, saved_step: int) -> None:
        self.process, self.scratch, self.saved_step = process, scratch, saved_step
        self.publisher = Publisher(process.run, process.deadline)  # only the first process uses it
        process.cleanup.callback(self.publisher.close)

    def poll(self) -> tuple[int, bool]:
        """Returns the signal that any of the processes has had, or 0, and whether the clock asks for a checkpoint."""
        is_due = False
        if ranks.is_main():
            self.publisher.check_claim()
            is_due = self.publisher.is_due()
        stop_signal, is_timed = ranks.highest(self.process.stop_signal, is_due)
        return stop_signal, bool(is_timed)

    def save_and_go_on(self, step: int, save: Save, is_timed: bool) -> None:
        must_exit = is_timed and self.publisher.must_exit_to_keep
        is_stored = self.save(step, save, is_last=must_exit)
        if is_stored and self.process.stop_signal:  # a Docker slot would answer 85 by restarting the job that it evicts
            self.process.leave_on_signal()
        if is_stored:
            log.info("Exiting so that HTCondor can spool the checkpoint. It restarts the job right away.")
            self.process.leave(EXIT_CHECKPOINT, "checkpoint")

    def save_and_stop(self, step: int, save: Save, stop_signal: int) -> NoReturn:
        self.process.stop_signal = stop_signal
        where = f"row {step:,}" if ranks.is_main() and self.process.run.record.is_prediction else f"step {step}"
        log.info(f"{'It is time' if stop_signal == TIME_IS_UP else 'Asked'} to stop at {where}.")
        if step and not self.save_unless_stored(step, save):
            log.warning(f"Step {step} could not be saved. The next start goes back to the checkpoint before.")
        self.process.leave_on_signal()

    def save_and_pause(self, step: int, save: Save, evaluate: Callable[[], None] | None = None) -> NoReturn:
        """Saves, evaluates, and ends the process.

        The evaluation follows the save, so nothing that it changes can reach the rest of the run.
        """
        if not self.save_unless_stored(step, save):
            raise MachineError(f"Step {step} could not be saved, so the run cannot pause there.")
        if evaluate:
            evaluate()
        but = ", without --start_over," if self.process.run.settings.start_over else ""
        log.info(f"Paused at step {step}. Submit the run again{but} to go on.")
        self.process.leave(0, "paused")

    def save_unless_stored(self, step: int, save: Save) -> bool:
        return ranks.on_main(self._stored_step) == step or self.save(step, save, is_last=True)

    def save(self, step: int, save: Save, is_last: bool) -> bool:
        """Saves to scratch and starts the copy to the store.

        The last save waits for it, and returns whether it arrived.
        """
        folder = self.scratch / f"checkpoint-{step}"
        self.saved_step = step
        ranks.on_main(self.publisher.wait)  # all wait, so that scratch holds one checkpoint at a time
        self.publisher.save_began = time.monotonic()
        failure = in_memory = None
        try:
            folder.mkdir(exist_ok=True)
            in_memory = save(folder, is_last)
        except Exception as error:
            if not kinds_of(error) & {"OSError", "SafetensorError", "RuntimeError"}:  # as each reports a full disk
                raise
            failure = error
        (has_failed,) = ranks.highest(failure is not None)

        def publish() -> bool:
            if has_failed:
                shutil.rmtree(folder, ignore_errors=True)
                self.publisher.failed(folder.parent, failure)
                return False
            self.publisher.publish(folder, step, is_last, in_memory)
            return is_last and self.publisher.wait()

        return ranks.on_main(publish)

    def _stored_step(self) -> int:
        self.publisher.wait()
        return self.process.run.record.checkpoint_step
