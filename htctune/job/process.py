"""Ends the process, on a signal or an error, with the exit code that train.sub expects."""

import atexit
import gc
import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from htctune.data import hub
from htctune.errors import EXIT_BUG, EXIT_CHECKPOINT, explain
from htctune.job.machine import ranks, slot
from htctune.job.machine.deadline import Deadline
from htctune.job.outputs import script_files
from htctune.job.run import Run
from htctune.log import log, log_copy
from htctune.secrets import redact
from htctune.storage import arrivals
from htctune.storage.claim import Superseded
from htctune.storage.replacing import REPLACED

# The end of the slot's time stops a job as a signal does. Its number is below SIGTERM's, which wins among processes.
TIME_IS_UP = signal.SIGALRM
EVICTION_WAIT_SECONDS = 180  # HTCondor looks at a job's rules about once a minute


def prepare_process() -> None:
    """Sets the libraries up for a slot. Most of this works only before they are imported."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[name] = str(slot.cpus())
    for name in ("TQDM_DISABLE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or W&B would send its own errors to a third party
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which --deterministic needs
    gc.set_threshold(10_000)  # at Python's default, looking for garbage takes a quarter of the imports' time

    # On a GPU, transformers would fetch kernels from the Hub and run them. Some models ignore its switch for
    # that, but all fetch through one package, which now counts as not installed.
    os.environ["USE_HUB_KERNELS"] = "NO"
    if kernels := sys.modules.setdefault("kernels", None):  # type: ignore[arg-type]
        vars(kernels).pop("get_kernel", None)  # the script has imported it, and bitsandbytes would fetch with this
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # its advice to install that package
    if "huggingface_hub" in sys.modules:  # importing it now would fix settings that the script may yet change
        hub.be_patient()


class Process:
    run: Run  # absent until the settings have been read, in which there may be a mistake to report

    def __init__(self) -> None:
        self.received_signal = 0
        self.deadline = Deadline()
        self.defers_signals = False  # while there is something to save
        self.after_signal: Callable[[], None] = lambda: None  # if it is deferred
        self.has_begun = False
        self.cleanup = ExitStack()
        self.output_folders: list[Path] = []  # whose new files are copied to results/RUN at the end
        self._pid, self._began = os.getpid(), slot.began()
        self._goes_home = ranks.is_main() and slot.brings_home(REPLACED)
        self._has_packed_up = False
        atexit.register(self._at_the_scripts_end)
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        sys.excepthook = lambda _, error, __: self.fail(error)
        if self.deadline.is_restart and self.deadline.is_near():
            self._wait_for_eviction()

    @property
    def stop_signal(self) -> int:
        """The reason to save and leave: a signal's number, TIME_IS_UP, or 0 to go on."""
        return self.received_signal or (TIME_IS_UP if self.deadline.is_near() else 0)

    @stop_signal.setter
    def stop_signal(self, number: int) -> None:
        """Takes over a signal that another process has seen."""
        self.received_signal = self.received_signal or number

    def leave(self, exit_code: int, reason: str, error: str | None = None) -> NoReturn:
        """Ends the process now. Unwinding the Trainer would evaluate, and shutting Python down takes seconds."""
        self.defers_signals = True
        try:
            self.cleanup.close()
            if exit_code == EXIT_CHECKPOINT and ranks.is_main():
                self.deadline.pass_on()
            if hasattr(self, "run"):
                is_superseded = self.run.is_superseded()
                self.run.close(reason, error)
                if not is_superseded:
                    self._pack_up(goes_on=exit_code == EXIT_CHECKPOINT)
        except OSError as fault:
            log.warning(f"Cannot write {fault.filename}: {fault.strerror}.")
        finally:
            for worker in multiprocessing.active_children():
                worker.kill()
                worker.join()
            with suppress(OSError, ValueError, RuntimeError):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(exit_code)

    def leave_on_signal(self) -> NoReturn:
        if self.stop_signal == TIME_IS_UP:
            log.info("The slot's time is nearly up. The job leaves, and goes on in another slot.")
            self.leave(EXIT_CHECKPOINT, "time limit")
        self.leave(128 + self.stop_signal, "interrupted" if self.stop_signal == signal.SIGINT else "evicted")

    def note_arrivals(self) -> None:
        if self._goes_home:
            arrivals.note(self.run.results, str(slot.job_id()), self._began)

    def _at_the_scripts_end(self) -> None:
        if os.getpid() == self._pid and hasattr(self, "run"):
            self.defers_signals = True
            try:
                self._pack_up(goes_on=False)
            except OSError as error:
                self.fail(error)

    def _pack_up(self, goes_on: bool) -> None:
        """Leaves in results/RUN what HTCondor is to bring home, and no more."""
        if ranks.is_main() and not self._has_packed_up:
            self._has_packed_up = True
            script_files.collect(self.run, self.output_folders, self._began, self.has_begun)
            if self._goes_home:
                arrivals.sort_out(self.run.results, self._began, goes_on)

    def _wait_for_eviction(self) -> NoReturn:
        """Waits to be evicted, and exits again if it is not.

        HTCondor answers exit 85 with a restart, even at the end of the slot. Exiting so again is a reminder.
        """
        time.sleep(EVICTION_WAIT_SECONDS)
        self.leave(EXIT_CHECKPOINT, "time limit")

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # a forked data worker, which must not act for the job
            if not self.defers_signals:
                os._exit(128 + number)
            return
        self.received_signal = number
        if not self.defers_signals:
            log.info(f"Stopping on {signal.Signals(number).name}. There is nothing new to save.")
            self.leave_on_signal()
        self.after_signal()

    def fail(self, error: BaseException) -> NoReturn:
        self.defers_signals = True
        sys.stderr = sys.__stderr__  # torch.distributed swaps it for a buffer while an error is reported
        is_superseded = hasattr(self, "run") and self.run.is_superseded()
        failure = Superseded() if is_superseded else explain(error)
        if ranks.count() > 1 and not (failure and ranks.is_main()):
            # The first process may be about to report the same mistake, or another may have left and so broken
            # the connection. Either way the launcher sends a signal, and one message is enough.
            deadline = time.monotonic() + (30 if failure and not self.has_begun else 2)
            while time.monotonic() < deadline and not self.received_signal:
                time.sleep(0.05)
            if self.received_signal:
                self.leave_on_signal()
        if failure:
            _report(f"Error: {failure}")
            self.leave(failure.exit_code, "failed", redact(str(failure)))
        _report("".join(traceback.format_exception(error)))
        self.leave(EXIT_BUG, "failed", redact(f"{type(error).__name__}: {error}"))


def _report(text: str) -> None:
    log_copy.write(f"{redact(text)}\n")
    with suppress(OSError):  # a full disk must not cost the exit code too
        print(redact(text), file=sys.stderr)
