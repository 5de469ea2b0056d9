"""The note by which a run knows its sweep. It lies in results/RUN, and so travels with each job."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from htctune.storage.replacing import write_whole

MEMBERSHIP_FILE = "sweep.json"


@dataclass
class SweepMembership:
    sweep: str
    setting: str  # the name that its seeds and folds share
    repeats: int  # how many runs that setting has
    flags: dict[str, Any]  # of a script that reads its own, which the run's record cannot know
    inputs: dict[str, str] = field(default_factory=dict)  # the checksum of each of the user's files that it reads
    # If an earlier release began the sweep. Its runs can be compared only if all have the same split and defaults.
    rules: int | None = None
    defaults: dict[str, Any] | None = None

    @classmethod
    def read(cls, results: Path) -> "SweepMembership | None":
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads((results / MEMBERSHIP_FILE).read_bytes()))
        return None

    def write(self, results: Path) -> None:
        write_whole(results / MEMBERSHIP_FILE, json.dumps(asdict(self), indent=2) + "\n")
