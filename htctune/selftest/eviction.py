"""Evicts a real run of train.py, resumes it, and compares it with one that was left alone."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from htctune.errors import UserError
from htctune.storage.record import METRICS_FILE
from htctune.storage.store import Store, run_folder

CODE = Path(__file__).resolve().parents[2]
TRAIN_PY = ("htctune/kit/train.py", "train.py")  # the first, if the user has a train.py of their own
STEPS = 100
SECONDS_PER_START = 90
EVICTED = 143


def evict_and_resume(run: str, folder: Path) -> int:
    """Evicts a run and resumes it, and returns the step at which it was evicted."""
    from htctune.selftest import made_up

    model = made_up.write_model(folder / "model", "classification", made_up.TINY, dropout=0.1)
    flags = ["--model_name_or_path", str(model), "--train_file", str(made_up.write_table(folder / "rows.csv"))]
    flags += f"--max_steps {STEPS} --logging_steps 1 --learning_rate 0.001 --deterministic".split()
    staging = os.environ.get("STAGING_DIR", "").strip()
    staging = staging and str(Path(staging).absolute())
    # With staging, the second start has nothing else to go on. The spool would bring the run's folder along.
    first, second, unbroken = folder / "first", folder / ("second" if staging else "first"), folder / "unbroken"
    try:
        _train([run, *flags], first, staging, evict_at="Step 5/")
        _train([run, *flags], second, staging)
    finally:
        if staging:
            shutil.rmtree(run_folder(run, staging), ignore_errors=True)
    _train([run, *flags], unbroken, staging="")

    results = run_folder(run)
    record = Store(second / results).read_record()
    starts = record.starts if record else []
    if len(starts) != 2 or not 0 < starts[0].to_step == starts[1].from_step:
        spans = ", ".join(f"steps {start.from_step} to {start.to_step}" for start in starts)
        raise UserError(
            f"train.py did not go on from the step at which it was evicted. Its record has {spans or 'no start'}."
        )
    for name in ("model/model.safetensors", METRICS_FILE):
        if (second / results / name).read_bytes() != (unbroken / results / name).read_bytes():
            raise UserError(f"After an eviction at step {starts[0].to_step}, {name} differs from an unbroken run's.")
    return starts[0].to_step


def _train(arguments: list[str], sandbox: Path, staging: str, evict_at: str | None = None) -> None:
    sandbox.mkdir(exist_ok=True)
    environment = os.environ | {"STAGING_DIR": staging, "HTCTUNE_MODEL_URL": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(CODE), *sys.path[1:]])
    command = [sys.executable, str(next(CODE / name for name in TRAIN_PY if (CODE / name).exists())), *arguments]
    process = subprocess.Popen(
        command, cwd=sandbox, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    watchdog = threading.Timer(SECONDS_PER_START, process.kill)
    watchdog.start()
    lines = []
    try:
        for line in process.stdout or []:
            lines.append(line.strip())
            if evict_at and evict_at in line:
                process.terminate()
        code, was_too_slow = process.wait(), watchdog.finished.is_set()
    finally:
        watchdog.cancel()
        process.kill()

    expected, last_line = EVICTED if evict_at else 0, next(filter(None, reversed(lines)), "nothing")
    if was_too_slow:
        raise UserError(f"train.py had not ended after {SECONDS_PER_START} s. It last said: {last_line}")
    if code != expected:
        raise UserError(f"train.py ended with exit code {code} in place of {expected}. It last said: {last_line}")
