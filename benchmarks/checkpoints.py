"""What saving and resuming bert-base-cased costs, beside the time to copy the same bytes."""

import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.measure import ENVIRONMENT, RUN_SH, print_header, print_row
from htctune.worker.publisher import STAGING_MINUTES

FLAGS = "--model_name_or_path google-bert/bert-base-cased --batch_size 2 --logging_steps 1 --eval_strategy no"


def start(folder: Path, steps: int, *flags: str) -> tuple[list[float], float]:
    """Evicts the run after some steps. Returns when each step ended, and how long SIGTERM took."""
    folder.mkdir(exist_ok=True)
    environment = ENVIRONMENT | {"STAGING_DIR": str(folder / "staging")}
    began, ends = time.monotonic(), []
    command = [RUN_SH, "run", *FLAGS.split(), *flags]
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if re.search(r"Step \d+/", line):
                ends.append(time.monotonic() - began)
                if len(ends) == steps:
                    process.terminate()
    assert process.returncode == 143
    return ends[:steps], time.monotonic() - began - ends[steps - 1]


def copy_seconds(source: Path) -> float:
    began = time.monotonic()
    with source.open("rb") as file, source.with_name("copy").open("wb") as copy:
        shutil.copyfileobj(file, copy, 4 << 20)
        copy.flush()
        os.fsync(copy.fileno())
    seconds = time.monotonic() - began
    source.with_name("copy").unlink()
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fresh, _ = start(folder, 20)
        saving, _ = start(folder / "saving", 55, "--save_steps", "20")  # two saves, each with time to be copied
        restarts = [start(folder, 2) for _ in range(3)]
        archive = next((folder / "staging").rglob("*.tar"))
        copy, size = statistics.median(copy_seconds(archive) for _ in range(3)), archive.stat().st_size

    step = (fresh[-1] - fresh[4]) / 15
    cost = (saving[-1] - saving[4] - 50 * step) / 2
    print_header("What", "Time")
    print_row(f"Copying and syncing a checkpoint's {size / 1e9:.1f} GB", f"{copy:.1f} s")
    print_row("One step", f"{step:.1f} s")
    print_row("SIGTERM to exit, with the rest of that step", f"{statistics.median(stop for _, stop in restarts):.1f} s")
    print_row("Start to the end of the first step, for a new run", f"{fresh[0]:.1f} s")
    print_row("The same, resuming", f"{statistics.median(ends[0] for ends, _ in restarts):.1f} s")
    print_row("Training time lost to one timed checkpoint", f"{cost:.1f} s, or {cost / (60 * STAGING_MINUTES):.1%}")


if __name__ == "__main__":
    main()
