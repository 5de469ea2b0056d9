"""Tells how training is going: in the log, in metrics.jsonl and run.json, and to the trackers."""

import time
from contextlib import AbstractContextManager, ExitStack
from typing import IO, Any

from htctune.job.machine import slot
from htctune.job.run import Run
from htctune.job.tracking import Event, Tracker
from htctune.log import duration, log, score
from htctune.pools import too_long_for_ospool, too_slow_to_save
from htctune.storage.record import METRICS_FILE, metric_events, to_json

FORECAST_SECONDS = 120  # of training, by when the first steps no longer skew the time left


def write_metrics(run: Run, log_history: list[dict[str, Any]]) -> None:
    with run.claim.replacing(run.results / METRICS_FILE) as file:
        file.write("".join(map(to_json, metric_events(log_history))).encode())


def list_scores(event: Event) -> str:
    scores = {name: value for name, value in event.items() if name != "epoch" and isinstance(value, float)}
    return ", ".join(f"{name} {score(value)}" for name, value in scores.items())


class Progress:
    def __init__(self, run: Run, cleanup: ExitStack, step: int, max_steps: int, checkpoint_bytes: int) -> None:
        self.run, self.cleanup, self.max_steps, self.checkpoint_bytes = run, cleanup, max_steps, checkpoint_bytes
        self.first_step, self.began = step, time.monotonic()
        self.has_forecast = False
        self.trackers: list[Tracker] = []
        self.metrics_file: IO[bytes] | None = None  # None while the file lacks events

    def begin(self, log_history: list[dict[str, Any]], trackers: list[AbstractContextManager[Tracker]]) -> None:
        verb = "Resuming" if self.first_step else "Starting"
        log.info(f"{verb} from step {self.first_step} of {self.max_steps}.")
        # The checkpoint's history replaces the file, and with it whatever a killed start had added.
        self._write_all_metrics(log_history)
        self.trackers = [self.cleanup.enter_context(tracker) for tracker in trackers]
        self.began = time.monotonic()

    def end_step(self, step: int) -> None:
        seconds, steps = time.monotonic() - self.began, step - self.first_step
        seconds_left = seconds / steps * (self.max_steps - step)
        self.run.reached(step, seconds_left)
        if steps == 1:
            self._warn_of_short_grace(step_seconds=seconds)
        if seconds >= FORECAST_SECONDS and not self.has_forecast:
            self.has_forecast = True
            if slot.on_ospool() and (advice := too_long_for_ospool(seconds_left, slot.earlier_starts())):
                log.warning(advice)

    def report_latest(self, log_history: list[dict[str, Any]]) -> None:
        for event in metric_events(log_history[-1:]):
            self._append_to_metrics(event, log_history)
            log.info(self._describe(event))
            for track in self.trackers:
                track(event)
            self.run.note_event(event)

    def _write_all_metrics(self, log_history: list[dict[str, Any]]) -> None:
        write_metrics(self.run, log_history)
        # Kept open, so that a job which is overtaken appends to its own file and not to its successor's.
        self.metrics_file = self.cleanup.enter_context((self.run.results / METRICS_FILE).open("ab", buffering=0))

    def _append_to_metrics(self, event: Event, log_history: list[dict[str, Any]]) -> None:
        line = to_json(event).encode()
        try:
            if not self.metrics_file:
                self._write_all_metrics(log_history)
            elif self.metrics_file.write(line) < len(line):
                self.metrics_file = None
        except OSError as error:
            if self.metrics_file:
                log.warning(f"Cannot append to {METRICS_FILE}: {error.strerror}. It catches up when there is room.")
            self.metrics_file = None

    def _describe(self, event: Event) -> str:
        step = event["step"]
        where = f"Step {step}/{self.max_steps} ({step / self.max_steps:.0%}), epoch {event.get('epoch', 0):.2f}"
        if "loss" in event:
            return f"{where}: loss {event['loss']:.4f}, {duration(self.run.record.seconds_left or 0)} left"
        return f"{where}: {list_scores(event)}"

    def _warn_of_short_grace(self, step_seconds: float) -> None:
        advice = too_slow_to_save(self.checkpoint_bytes, slot.grace_seconds(), step_seconds)
        if advice and slot.under_htcondor():
            log.warning(advice)
