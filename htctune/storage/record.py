"""What a run says about itself: run.json and metrics.jsonl."""

import json
import math
from dataclasses import asdict, dataclass, field, fields
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from htctune.errors import UserError
from htctune.storage.migrations import upgrade_record

FORMAT = 3  # the earlier ones lack only fields that have a default
RECORD_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
STUCK_STARTS = 3


@dataclass
class Start:
    """One process's part in a run."""

    from_step: int
    to_step: int
    reason: str  # why it ended: finished, evicted, interrupted, checkpoint, time limit, paused, failed or killed
    host: str
    device: str = ""
    gpus: int = 0
    seconds: float = 0.0
    pid: int = 0
    script: str = ""  # its checksum
    versions: dict[str, str] = field(default_factory=dict)
    activity: str = ""  # what it did last: preparing, training, evaluating or testing
    error: str | None = None
    flags: list[str] | None = None  # those of a script that reads its own, if this start has noted them
    training: dict[str, Any] = field(default_factory=dict)  # the precision, and Trainer's main arguments as they were


@dataclass
class Record:
    run: str
    id: str  # also the W&B run's id
    identity: dict[str, Any]  # the settings and content that every start must share
    format: int = FORMAT
    state: Literal["running", "stopped", "paused", "failed", "finished"] = "running"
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
    staging: str = ""  # where its checkpoints were last kept; empty for results/ and the spool
    discarded: list[str] = field(default_factory=list)  # the ids of the runs that --start_over has ended
    evaluation: dict[str, Any] = field(default_factory=dict)  # the latest one
    model_files: dict[str, int] = field(default_factory=dict)  # what was delivered, with sizes
    exported_from: str | None = None  # the id of the run whose checkpoint this one only delivers
    rules: int = 1  # their version: see migrations.py
    test: dict[str, Any] = field(default_factory=dict)  # the counts, scores and mistakes of a test or a prediction
    delivered_to: str | None = None  # the folder in results/, the archive on staging, or the URL
    checksums: dict[str, str] = field(default_factory=dict)  # of the files of the model, or of the predictions
    defaults: dict[str, Any] = field(default_factory=dict)  # those that followed from the data and the model
    flags: list[str] = field(default_factory=list)  # that were left to a script which reads its own
    warnings: list[str] = field(default_factory=list)  # about the delivered model, from its validation

    @property
    def is_delivered_elsewhere(self) -> bool:
        return bool(self.delivered_to and self.delivered_to.endswith(".tar"))

    @property
    def is_prediction(self) -> bool:
        """Tells whether this is a run of predict.py or `job.map`, whose steps are rows."""
        return "input" in self.identity and "input_file" in self.settings

    def has_identity(self, identity: dict[str, Any]) -> bool:
        """Compares the identities. A flag that spells one of the run's defaults out changes nothing."""
        return self.defaults | self.identity == self.defaults | identity

    def has_paused_at(self, step: int) -> bool:
        return any(start.reason == "paused" and start.to_step == step for start in self.starts)

    def to_json(self) -> bytes:
        return to_json(asdict(self), indent=2).encode()

    @classmethod
    def from_json(cls, content: bytes) -> "Record | None":
        """Parses a run.json. Returns None if the content is damaged."""
        try:
            values = json.loads(content)
            if values["format"] > FORMAT:
                raise UserError("This run was written by a newer htctune. Update the kit to open it.")
            upgrade_record(values)
            record = cls(**values | {"starts": [Start(**start) for start in values["starts"]]})
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        return record if all(map(_has_declared_types, [record, *record.starts])) else None


def gpu_hours(record: Record) -> float:
    return sum(start.gpus * start.seconds for start in record.starts) / 3600


def why_stuck(record: Record) -> str | None:
    """Returns advice, if the last few starts have all ended with nothing new saved."""
    ended = [start for start in record.starts if start.reason != "running"][-STUCK_STARTS:]
    if len(ended) < STUCK_STARTS or any(start.from_step != record.checkpoint_step for start in ended):
        return None
    last = ended[-1]
    is_testing = last.activity == "testing" and last.reason in ("evicted", "checkpoint", "time limit")
    if is_testing or last.reason in ("finished", "paused"):
        return None
    if last.reason == "failed":
        cause = f"The last one failed: {last.error}"
    elif last.activity == "evaluating":
        cause = "Its slots end before one evaluation does. Use fewer validation rows, or ask for a faster GPU."
    elif last.activity == "preparing":
        cause = "Its slots end while it downloads and prepares. A pack, or less data, would shorten that."
    else:
        cause = (
            "It is killed before it saves. Lower --checkpoint_minutes. If the pool gave no warning, try more memory=."
        )
    return f"The last {STUCK_STARTS} starts made no progress from step {record.checkpoint_step}. {cause}"


def _has_declared_types(entry: Any) -> bool:
    """Tells whether each field has its declared type.

    A record that was edited by hand may parse, and still break what reads it.
    """

    def accepts(kind: Any, value: Any) -> bool:
        origin = get_origin(kind)
        if origin is Literal:
            return value in get_args(kind)
        if origin is UnionType:
            return any(accepts(option, value) for option in get_args(kind))
        return isinstance(value, int | float if kind is float else origin or kind)

    return all(accepts(declared.type, getattr(entry, declared.name)) for declared in fields(entry))


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns strict JSON with a line end. NaN and infinity, which JSON lacks, become null."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent) + "\n"


def metric_events(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the events of Trainer's log history, except its closing summary, which covers only the last start."""
    events = (dict(sorted(event.items())) for event in history if "total_flos" not in event)
    return [{"step": event["step"]} | without_timings(event) for event in events]


def without_timings(metrics: dict[str, Any]) -> dict[str, Any]:
    """Drops the timings. What is left is the same however often the run was interrupted."""
    return {name: value for name, value in metrics.items() if not name.endswith(("_runtime", "_per_second", "_time"))}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
