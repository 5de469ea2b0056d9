"""What saving and resuming bert-base-cased costs, beside the time to copy the same bytes."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.measure import ENVIRONMENT, RUN_SH, print_header, print_row, spread
from htctune.job.checkpoints.publisher import STAGING_MINUTES

FLAGS = "--model_name_or_path google-bert/bert-base-cased --batch_size 2 --logging_steps 1 --eval_strategy no"
REPEATS = 5
PAUSE_SECONDS = 8  # on a virtual machine, memory that was freed a moment ago is far quicker to use again


def start(folder: Path, steps: int, *flags: str) -> tuple[list[float], float]:
    """Evicts the run after some steps. Returns when each step ended, and how long SIGTERM took."""
    folder.mkdir(exist_ok=True)
    environment = ENVIRONMENT | {"STAGING_DIR": str(folder / "staging")}
    time.sleep(PAUSE_SECONDS)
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


def forget(path: Path) -> Path:
    """Drop the file from the page cache: the machine that resumes a run has never seen its checkpoint."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


def copy_seconds(source: Path) -> float:
    began, copy = time.monotonic(), source.with_name("copy")
    with shutil.copyfile(source, copy).open("rb") as file:
        os.fsync(file.fileno())
    seconds = time.monotonic() - began
    copy.unlink()
    return seconds


def main() -> None:
    new, resumed, stops, cold, warm = [], [], [], [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plain, _ = start(folder / "plain", 55)
        saving, _ = start(folder / "saving", 55, "--save_steps", "20")  # two saves, each with time to be copied
        for _ in range(REPEATS):
            new.append(start(folder, 2, "--start_over")[0][0])
            archive = forget(next((folder / "staging").rglob("*.tar")))
            ends, stop = start(folder, 5)
            resumed.append(ends[0])
            stops.append(stop)
            time.sleep(PAUSE_SECONDS)
            cold.append(copy_seconds(forget(archive)))
            warm.append(copy_seconds(archive))
        size = archive.stat().st_size

    cost = (saving[-1] - saving[4] - plain[-1] + plain[4]) / 2
    print_header("What", "Time")
    print_row(f"Copying and syncing a checkpoint's {size / 1e9:.1f} GB", spread(cold))
    print_row("The same again at once, from the page cache", spread(warm))
    print_row("One step", f"{(plain[-1] - plain[4]) / 50:.1f} s")
    print_row("SIGTERM to exit, with the rest of that step", spread(stops))
    print_row("Start to the end of the first step, for a new run", spread(new))
    print_row("The same, resuming", spread(resumed))
    print_row("Training time lost to one timed checkpoint", f"{cost:.1f} s, or {cost / (60 * STAGING_MINUTES):.1%}")


if __name__ == "__main__":
    main()
