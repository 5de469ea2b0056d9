"""The job's log: plain lines with the time of day, which read as well in a file as in a terminal."""

import logging
import re
import sys
from contextlib import suppress
from pathlib import Path

from htctune.secrets import redact

log = logging.getLogger("htctune")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        return printable(redact(f"{self.formatTime(record, '%H:%M:%S')}  {prefix}{record.getMessage()}"))


class _Copy(logging.Handler):
    """Holds lines back until it is given a file, and while the disk is full."""

    def __init__(self) -> None:
        super().__init__()
        self.path: Path | None = None
        self.pending = b""

    def keep_in(self, path: Path) -> None:
        self.path = path
        self.write("")

    def emit(self, record: logging.LogRecord) -> None:
        self.write(f"{self.format(record)}\n")

    def write(self, text: str) -> None:
        self.pending += text.encode(errors="replace")
        if self.path:
            with suppress(OSError):
                self.path.parent.mkdir(exist_ok=True)
                with self.path.open("ab", buffering=0) as file:
                    self.pending = self.pending[file.write(self.pending) :]


log_copy = _Copy()


def start_logging(quiet: bool = False) -> None:
    log.handlers, log.propagate = [logging.StreamHandler(sys.stdout), log_copy], False
    for handler in log.handlers:
        handler.setFormatter(_Formatter())
    log.setLevel(logging.WARNING if quiet else logging.INFO)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def score(value: float, decimals: int = 4) -> str:
    """Formats a score, with an exponent if it is tiny or huge. An error in the user's units can be of any size."""
    return f"{value:.{decimals}f}" if value == 0 or 1e-3 <= abs(value) < 1e7 else f"{value:.3e}"


def with_intervals(metrics: dict[str, float]) -> dict[str, str]:
    """Writes a sentence for each score that has an interval."""
    ends = {name: [metrics.get(name + ending) for ending in ("", "_low", "_high")] for name in metrics}
    texts = {name: [score(each) for each in values if each is not None] for name, values in ends.items()}
    return {name: "{} {} (95% interval: {} to {}).".format(name, *each) for name, each in texts.items() if each[2:]}


def printable(text: str) -> str:
    """Escapes control characters. A log may quote a user's data, whose escape codes a terminal would act on."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)
