"""Is there room on staging? Walking it to count would load a file system that all of CHTC shares."""

import math
import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from htctune.cli.check.findings import Findings
from htctune.storage.store import MAX_CHECKPOINTS, MAX_ITEMS

DEFAULT_GIGABYTES, DEFAULT_ITEMS = 100, 1000  # CHTC's


@dataclass
class Room:
    bytes: float
    items: float
    knows_usage: bool  # if not, this is the whole quota


def room_on(staging: Path, has_usual_quota: bool) -> Room:
    usual_gigabytes, usual_items = (DEFAULT_GIGABYTES, DEFAULT_ITEMS) if has_usual_quota else (math.inf, math.inf)
    row = _get_quotas(staging)
    gigabytes = float(os.environ.get("STAGING_QUOTA_GB", row.get("Disk_Limit(GB)", usual_gigabytes)))
    items = float(os.environ.get("STAGING_QUOTA_ITEMS", row.get("File_Limit", usual_items)))
    free_bytes = min(1e9 * (gigabytes - row.get("Disk_Used(GB)", 0)), shutil.disk_usage(staging).free)
    return Room(max(free_bytes, 0), max(items - row.get("Files_Used", 0), 0), "Disk_Used(GB)" in row)


def _get_quotas(staging: Path) -> dict[str, float]:
    """Returns the folder's row in the table of CHTC's get_quotas, by heading. It is empty if there is no such row."""
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        table = subprocess.run(["get_quotas", "-p", staging], capture_output=True, text=True, timeout=20).stdout
        headings, *rows = (line.split() for line in table.splitlines() if line.strip())
        for path, *cells in rows:
            if staging.is_relative_to(path):
                return dict(zip(headings[1:], (float(cell.replace("N/A", "inf")) for cell in cells), strict=True))
    return {}


def room_for(runs: int, findings: Findings) -> tuple[int, float]:
    """Returns the most items and bytes that the runs take on staging. A model is written when no checkpoint is."""
    being_written = max(findings.checkpoint_bytes, findings.staged_model_bytes)
    return runs * (MAX_ITEMS + 1), runs * ((MAX_CHECKPOINTS - 1) * findings.checkpoint_bytes + being_written)
