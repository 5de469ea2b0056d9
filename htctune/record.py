"""What a run says about itself: run.json and metrics.jsonl."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from htctune.errors import UserError

FORMAT = 1
RECORD_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"


@dataclass
class Start:
    """One process's share of a run."""

    from_step: int
    to_step: int
    reason: str  # why it ended: finished, evicted, interrupted, checkpoint, failed or killed; else running
    host: str
    device: str = ""


@dataclass
class Record:
    run: str
    id: str  # also the W&B run's id
    identity: dict[str, Any]  # the settings and content that every start must share
    format: int = FORMAT
    state: Literal["running", "stopped", "failed", "finished"] = "running"
    step: int = 0
    max_steps: int = 0
    checkpoint_step: int = 0
    loss: float | None = None
    seconds_left: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    best_step: int | None = None
    error: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    commit: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    starts: list[Start] = field(default_factory=list)
    job: str | None = None  # the HTCondor job that last worked on the run
    updated: float = 0.0

    def to_json(self) -> bytes:
        return to_json(asdict(self), indent=2).encode()

    @classmethod
    def from_json(cls, content: bytes) -> "Record | None":
        """None if the content is damaged."""
        try:
            values = json.loads(content)
            if values["format"] > FORMAT:
                raise UserError("This run was written by a newer htctune. Update the kit to open it.")
            return cls(**values | {"starts": [Start(**start) for start in values["starts"]]})
        except (ValueError, TypeError, KeyError):
            return None


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON with a line end. NaN and infinity, which JSON lacks, become null."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent) + "\n"


def metric_events(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Trainer's log history, less its closing summary, which covers only the last start."""
    events = (dict(sorted(event.items())) for event in history if "total_flos" not in event)
    return [{"step": event["step"]} | without_timings(event) for event in events]


def without_timings(metrics: dict[str, Any]) -> dict[str, Any]:
    """What is left is the same however often the run was interrupted."""
    return {name: value for name, value in metrics.items() if not name.endswith(("_runtime", "_per_second", "_time"))}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
