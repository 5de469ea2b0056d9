"""The kit against a tuned stock Trainer on each task's public data: time, memory, and the delivered model's score.

The two take turns, with a new seed in each round.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import task_data, task_scores
from benchmarks.measure import KIT, RUN_SH, Measurement, measure, print_header, print_row, spread
from benchmarks.speed import kit_results
from htctune.models.precision import Hardware, detect_hardware
from htctune.models.source import ModelSource, find_model
from htctune.settings import Settings

BATCH_SIZE = 32
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Work:
    model: str
    rows: tuple[int, int]  # for training and validation
    epochs: int
    learning_rate: float


WORK = {
    "multi_label": Work(MINILM, (6400, 1000), 1, 2e-4),
    "regression": Work(MINILM, (3200, 1000), 1, 1e-4),
    "token_classification": Work(MINILM, (3394, 1009), 1, 5e-4),
    "seq2seq": Work("google-t5/t5-small", (512, 64), 1, 1e-3),
}


@dataclass
class Run:
    process: Measurement
    training_seconds: float
    scores: dict[str, float]


def commands(task: str, model: Path, files: list[str], hardware: Hardware, seed: int) -> dict[str, list[str]]:
    work = WORK[task]
    shared = {"seed": seed, "num_train_epochs": work.epochs, "learning_rate": work.learning_rate, "warmup_steps": 0.1}
    shared |= {name: hardware.precision == name for name in ("bf16", "fp16")}
    flags = shared | {"task": task, "model_name_or_path": model, "train_file": files[0], "validation_file": files[1]}
    flags |= {"batch_size": BATCH_SIZE, "eval_strategy": "no"}  # the last step is still evaluated
    arguments = json.dumps(shared | {"per_device_train_batch_size": BATCH_SIZE})
    return {
        "expert": [sys.executable, str(KIT / "benchmarks/task_rivals.py"), task, str(model), *files, arguments],
        "kit": [RUN_SH, "kit", *(f"--{name}={value}" for name, value in flags.items())],
    }


def run_once(task: str, command: list[str], validation_file: str, on_gpu: bool) -> Run:
    with tempfile.TemporaryDirectory() as name:
        results = Path(name)
        process = measure(command, results, on_gpu)
        if command[0] == RUN_SH:
            results /= "results/kit"
            metrics, _ = kit_results(results, WORK[task].epochs)
        else:
            metrics = json.loads((results / "metrics.json").read_text())
        rows = list(map(json.loads, Path(validation_file).read_text().splitlines()))
        scores = task_scores.in_a_new_process(task, results / "model", rows)
    return Run(process, metrics["train_runtime"], scores)


def compare(task: str, source: ModelSource, options: argparse.Namespace, folder: Path) -> dict[str, list[Run]]:
    files = []
    for split, count in zip(("train", "dev"), options.rows or WORK[task].rows, strict=True):
        rows = task_data.sample(task, options.data, split, count)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        files.append(str(folder / f"{split}.jsonl"))
    hardware = detect_hardware({}, source)
    runs = defaultdict(list)
    for seed in range(options.rounds):
        for name, command in commands(task, source.with_weights(), files, hardware, seed).items():
            runs[name].append(run_once(task, command, files[1], hardware.has_gpu))
            print(f"Ran {task}, {name}, seed {seed}: {runs[name][-1]}", flush=True)
    return runs


def cells(runs: list[Run], rivals: list[Run]) -> list[str]:
    seconds = [run.process.seconds for run in runs]
    scores = {name: [run.scores[name] for run in runs] for name in runs[0].scores}
    return [
        spread(seconds),
        f"{median(run.training_seconds for run in runs):.1f} s",
        f"{median(run.process.gpu_bytes or run.process.private_bytes for run in runs) / 1e9:.2f} GB",
        "; ".join(f"{name} {median(each):.3f} ({min(each):.3f} to {max(each):.3f})" for name, each in scores.items()),
        "" if runs is rivals else f"{median(run.process.seconds for run in rivals) / median(seconds):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--tasks", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rows", nargs=2, type=int, metavar=("TRAIN", "VALIDATION"))
    parser.add_argument("--rounds", type=int, default=3, help="how many seeds each script runs with")
    options = parser.parse_args()

    results = {}
    for task in options.tasks:
        source = find_model(Settings("benchmark", model_name_or_path=WORK[task].model), {})
        with tempfile.TemporaryDirectory() as folder:
            results[task] = compare(task, source, options, Path(folder))
    print_header("Task", "Script", "Time", "Training alone", "Peak memory", "Scores", "Speed-up")
    for task, scripts in results.items():
        for name, runs in scripts.items():
            print_row(task, name, *cells(runs, scripts["expert"]))


if __name__ == "__main__":
    main()
