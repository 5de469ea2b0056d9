"""Tells a job when to save and leave, so that the end of its slot's time costs no step."""

import os
import time
from contextlib import suppress
from pathlib import Path

from htctune.job.machine import slot

SAVE_MARGIN = 1.5  # a save may take this many times as long as the longest so far


class Deadline:
    """submit/policy/time-limit.sub gives the two times, and evicts the job once it has saved and exited with 85."""

    def __init__(self) -> None:
        self.end, self.usual_save_time = slot.deadline_and_save_time()
        # HTCondor restarts a job in the same folder after exit 85, so this file lasts as long as the slot.
        self._note = Path(os.environ.get("_CONDOR_SCRATCH_DIR", ""), ".htctune-longest-save")
        self.is_restart = False
        self.longest_save = 0.0  # seconds
        with suppress(OSError, ValueError):
            self.longest_save, self.is_restart = float(self._note.read_text()), True

    def is_near(self, saves_before: int = 0) -> bool:
        """Tells whether it is time for the last save, or will be after that many others."""
        save_time = min(self.usual_save_time, self.end - SAVE_MARGIN * self.longest_save)
        return time.time() + saves_before * self.longest_save >= save_time

    def note_save(self, seconds: float) -> None:
        self.longest_save = max(self.longest_save, seconds)

    def pass_on(self) -> None:
        """Notes the longest save's duration for the process that HTCondor starts next in this slot."""
        with suppress(OSError):
            self._note.write_text(str(self.longest_save))
