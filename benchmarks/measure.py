"""Runs a command as a whole process, and measures it from outside."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HOME

KIT = Path(__file__).parent.parent.resolve()
RUN_SH = str(KIT / "run.sh")
ENVIRONMENT = os.environ | {"HTCTUNE_PYTHON": sys.executable, "HF_HOME": HF_HOME, "STAGING_DIR": ""}
# Given several GPUs, the rivals would use them all.
ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


class RunFailed(Exception):
    """Holds the command and its output."""


@dataclass
class Measurement:
    seconds: float
    private_bytes: int  # the peak; files that are only mapped into memory do not count
    gpu_bytes: int
    bytes_of_ranks: list[int]  # the private peak of each process that it has started for a GPU


def measure(command: list[str], folder: Path, on_gpu: bool = False, expected: int = 0, **variables: str) -> Measurement:
    with tempfile.TemporaryFile("w+") as output:
        gpu_before = _gpu_bytes() if on_gpu else 0
        began, private, gpu = time.monotonic(), 0, 0
        children: Counter[int] = Counter()
        environment = ENVIRONMENT | {"HF_DATASETS_CACHE": str(folder / "datasets")} | variables
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            private = max(private, _private_bytes(process.pid))
            if int(variables.get("HTCTUNE_GPUS", 1)) > 1:
                children |= {child.pid: _private_bytes(child.pid) for child in psutil.Process(process.pid).children()}
            gpu = max(gpu, _gpu_bytes() - gpu_before) if on_gpu else 0
            time.sleep(0.05)
        seconds = time.monotonic() - began
        output.seek(0)
        text = output.read()
    if process.returncode != expected:
        raise RunFailed(f"{' '.join(command)} failed:\n{text}")
    return Measurement(seconds, private, gpu, [children[pid] for pid in sorted(children)])


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")


def _private_bytes(pid: int) -> int:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024
    return 0


def _gpu_bytes() -> int:
    import torch

    free, total = torch.cuda.mem_get_info()
    return total - free
