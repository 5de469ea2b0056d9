"""The time and memory of `htctune report` for a sweep of 1,000 runs: copies of one real run, with made-up curves."""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import RUN_SH, measure, print_header, print_row, spread

SETTINGS, SEEDS, EVENTS, ROUNDS = 200, 5, 2000, 3


def write_copy(real: dict, folder: Path, setting: int, seed: int) -> None:
    generator = random.Random(f"{setting} {seed}")
    events = []
    for step in range(10, 10 * EVENTS + 1, 10):
        loss = 4 / (1 + step * (setting + 5) / 2e5) + generator.random() / 10
        events.append({"step": step, "epoch": step / 1000, "grad_norm": 1.0, "learning_rate": 1e-4, "loss": loss})
        if step % 1000 == 0:
            events.append({"step": step, "eval_loss": loss, "eval_accuracy": 1 - loss / 4.2})
    varied = {"learning_rate": (setting + 1) / 1e6, "seed": seed}
    record = real | {"run": folder.name, "step": 10 * EVENTS, "metrics": real["metrics"] | events[-1]}
    record |= {name: real[name] | varied for name in ("settings", "identity")}
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--page", type=Path, help="where to keep the report, to look at it")
    options = parser.parse_args()
    data = options.data.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder, results = Path(name), Path(name, "results")
        files = ["--train_file", f"{data}/banking77_train.csv", "--test_file", f"{data}/banking77_test.csv"]
        measure([RUN_SH, "real", *files, "--label_column", "category", "--max_steps", "50"], folder)
        real = json.loads((results / "real/run.json").read_text())
        shutil.rmtree(results / "real")
        for setting in range(SETTINGS):
            for seed in range(SEEDS):
                write_copy(real, results / f"sweep-{setting:03}-seed{seed}", setting, seed)

        command = [sys.executable, "-c", "from htctune.cli.main import main; main()", "report"]
        rounds = [measure(command, folder) for _ in range(ROUNDS)]
        memory = statistics.median(each.private_bytes for each in rounds)
        page = results / "report.html"
        print_header("Runs", "Time", "Peak private memory", "Page")
        seconds = spread([each.seconds for each in rounds])
        print_row(f"{SETTINGS * SEEDS:,}", seconds, f"{memory / 1e6:.0f} MB", f"{page.stat().st_size / 1e6:.1f} MB")
        if options.page:
            shutil.copy(page, options.page)


if __name__ == "__main__":
    main()
