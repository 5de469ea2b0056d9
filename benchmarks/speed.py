"""The kit against stock Trainer and TRL: training and one evaluation on the same rows, as whole processes.

With --generated it needs no network and no data. Otherwise --download fetches the three models ahead of time.
"""

import argparse
import csv
import json
import math
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers

from benchmarks import generated
from benchmarks.measure import ENVIRONMENT, KIT, RUN_SH, measure
from benchmarks.rounds import Rounds
from benchmarks.speed_table import Run, print_table
from htctune.models.precision import Hardware, detect_hardware
from htctune.models.source import ModelSource, find_model
from htctune.settings import Settings
from htctune.storage.archive import peek

# The model, and its rows for training and evaluation on a CPU and on a GPU.
WORK = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", (600, 64), (1707, 488)),
    "bert": ("google-bert/bert-base-cased", (600, 64), (1707, 488)),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", (600, 64), (1000, 256)),
}
GPU_EPOCHS = 3  # in one, a fast GPU would mostly time the imports
# Further runs of the kit on a GPU.
GPU_VARIANTS = {"bert": ["--deterministic", "--token_budget 4096"], "smollm": ["--deterministic"]}
# With --short: the kit and one rival at a time, the most telling first, and their training rows on a GPU.
SHORT = [
    ("bert", "batch 32", 3072),
    ("smollm", "", 640),
    ("bert", "batch 8", 640),
    ("minilm", "batch 32", 3072),
]
SHORT_TEST_ROWS = 128
SHORT_CPU_ROWS = (4, 2)  # only enough to run the code
PROFILED_STEPS = 6
# The kit takes each rival's batch size and learning rate, so that their quality can be compared.
LIKE_EXAMPLE = "--batch_size 8"
LIKE_EXPERT = "--batch_size 32 --learning_rate 1e-4"
LIKE_TRL = "--task causal --lora_rank 16 --prompt_column question --completion_column answer"

Commands = dict[str, list[str]]


@dataclass
class Comparison:
    work: str
    rows: tuple[int, int]  # for training and evaluation
    epochs: int
    only: str = ""

    def __str__(self) -> str:
        return f"{self.work}, {self.epochs} x {self.rows[0]} rows"


def plan(options: argparse.Namespace, has_gpu: bool) -> list[Comparison]:
    comparisons = []
    if options.short:
        for work, only, gpu_rows in SHORT:
            rows = (gpu_rows, SHORT_TEST_ROWS) if has_gpu else SHORT_CPU_ROWS
            comparisons.append(Comparison(work, options.rows or rows, options.epochs or 1, only))
    else:
        epochs = options.epochs or (GPU_EPOCHS if has_gpu else 1)
        for work, (_, cpu_rows, gpu_rows) in WORK.items():
            comparisons.append(Comparison(work, options.rows or (gpu_rows if has_gpu else cpu_rows), epochs))
    return [comparison for comparison in comparisons if comparison.work in options.work]


def real_rows(data: Path, work: str, split: str, count: int) -> list[dict[str, str]]:
    is_chat = work == "smollm"
    with (data / (f"gsm8k_{split}.jsonl" if is_chat else f"imdb_{split}.tsv")).open() as file:
        if is_chat:
            rows = list(map(json.loads, file))
        else:
            rows = [{"text": row["Text"], "label": row["Sentiment"]} for row in csv.DictReader(file, delimiter="\t")]
    return random.Random(0).sample(rows, count)


def model_source(work: str) -> ModelSource:
    return find_model(Settings("benchmark", model_name_or_path=WORK[work][0]), {})


def write_model(work: str, options: argparse.Namespace, folder: Path) -> None:
    if options.generated:
        generated.write_model(work, folder)
    elif options.random_weights:
        shutil.copytree(model_source(work).folder, folder, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin*"))
        kind = transformers.AutoModelForCausalLM if work == "smollm" else transformers.AutoModel
        transformers.set_seed(0)
        kind.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    else:
        folder.symlink_to(model_source(work).with_weights())


def write_inputs(comparison: Comparison, options: argparse.Namespace, folder: Path) -> None:
    work = comparison.work
    write_model(work, options, folder / "model")
    for split, count in zip(("train", "test"), comparison.rows, strict=True):
        rows = generated.rows(work, split, count) if options.generated else real_rows(options.data, work, split, count)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def contenders(comparison: Comparison, hardware: Hardware, is_short: bool, folder: Path) -> Commands:
    work, epochs = comparison.work, comparison.epochs
    model, train, test = (str(folder / name) for name in ("model", "train.jsonl", "test.jsonl"))

    def kit(precision: str, flags: str) -> list[str]:
        flags += " --bf16 false --fp16 false" if precision == "fp32" else ""
        flags += f" --num_train_epochs {epochs} --eval_strategy no"  # the last step is still evaluated
        flags += " --warmup_steps 0 --fit_head false"  # as the rivals train
        files = ["--model_name_or_path", model, "--train_file", train, "--validation_file", test]
        return [RUN_SH, "kit", *files, *flags.split()]

    def baseline(kind: str, precision: str) -> list[str]:
        return [sys.executable, str(KIT / "benchmarks/baselines.py"), kind, model, train, test, precision, str(epochs)]

    best = hardware.precision
    if work == "smollm":
        name, flags = f"kit, {best}", LIKE_TRL
        commands = {name: kit(best, flags)}
        if find_spec("trl"):
            commands[f"TRL, {best}"] = baseline("trl", best)
            if hardware.has_gpu:
                kernel = "flash attention" if find_spec("flash_attn") else "a dense mask"
                commands[f"TRL, padding-free by {kernel}, {best}"] = baseline("trl-padding-free", best)
        else:
            print("Skipping the rival TRL, since trl is not installed.")
    else:
        name, flags, commands = f"kit, batch 32, {best}", LIKE_EXPERT, {}
        # On a CPU with native bf16, fp32 stands for one without.
        for precision in dict.fromkeys([best] if hardware.has_gpu or is_short else [best, "fp32"]):
            commands[f"kit, batch 32, {precision}"] = kit(precision, LIKE_EXPERT)
            commands[f"expert, batch 32, {precision}"] = baseline("expert", precision)
            commands[f"kit, batch 8, {precision}"] = kit(precision, LIKE_EXAMPLE)
        commands["example, batch 8, fp32"] = baseline("example", "fp32")
    if hardware.has_gpu and not is_short:
        for variant in GPU_VARIANTS.get(work, []):
            commands[f"{name}, {variant}"] = kit(best, f"{flags} {variant}")
    return {name: command for name, command in commands.items() if comparison.only in name}


def kit_results(results: Path, epochs: int) -> tuple[dict[str, float], int]:
    """The metrics, and the number of real tokens that were trained on."""
    record = json.loads((results / "run.json").read_text())
    history = json.loads(peek(results / f"checkpoint-{record['step']}.tar", "trainer_state.json"))["log_history"]
    timings = next(event for event in history if "train_runtime" in event)
    return record["metrics"] | timings, epochs * record["data"]["train"]["tokens"]


def run_once(command: list[str], epochs: int, on_gpu: bool) -> Run:
    with tempfile.TemporaryDirectory() as name:  # a new one, or later rounds would find the rows tokenized
        folder = Path(name)
        process = measure(command, folder, on_gpu)
        if command[0] == RUN_SH:
            metrics, tokens = kit_results(folder / "results/kit", epochs)
        else:
            metrics, tokens = json.loads((folder / "metrics.json").read_text()), 0
    return Run(
        seconds=process.seconds,
        training_seconds=metrics["train_runtime"],
        peak_bytes=process.gpu_bytes or process.private_bytes,
        loss=metrics["eval_loss"],
        accuracy=metrics.get("eval_accuracy"),
        tokens=tokens,
    )


def prepared(comparison: Comparison, options: argparse.Namespace, hardware: Hardware, folder: Path) -> Commands:
    """The scripts that were asked for, with their inputs written."""
    commands = contenders(comparison, hardware, options.short, folder)
    chosen = {name: command for name, command in commands.items() if options.only in name}
    if chosen:
        write_inputs(comparison, options, folder)
    return chosen


def compare(options: argparse.Namespace, hardware: Hardware) -> None:
    rounds = Rounds(options.rounds, options.seconds)
    results: dict[str, dict[str, list[Run]]] = {}
    try:
        for comparison in plan(options, hardware.has_gpu):
            if not rounds.has_time():
                print(f"No time is left for {comparison}.")
                continue
            with tempfile.TemporaryDirectory() as folder:
                commands = prepared(comparison, options, hardware, Path(folder))
                run = partial(run_once, epochs=comparison.epochs, on_gpu=hardware.has_gpu)
                for name, result in rounds.alternate(commands, run):
                    print(f"Ran {comparison}: {name}, in {result.seconds:.1f} s", flush=True)
                    results.setdefault(str(comparison), {}).setdefault(name, []).append(result)
    finally:
        print_table(results, has_quality=not (options.generated or options.random_weights))
    if rounds.failures:
        sys.exit(f"These scripts failed: {'; '.join(rounds.failures)}")
    if not results:
        sys.exit("Nothing was run. Check --only and --seconds.")


def profile(options: argparse.Namespace, hardware: Hardware) -> None:
    comparison = plan(options, hardware.has_gpu)[0]
    environment = ENVIRONMENT | {"HTCTUNE_SCRIPT": str(KIT / "benchmarks/step_profile.py")}
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(comparison, options, Path(folder))
        name, command = next(iter(contenders(comparison, hardware, options.short, Path(folder)).items()))
        print(f"Profile of {comparison.work}: {name}", flush=True)
        subprocess.run([*command, "--max_steps", str(PROFILED_STEPS)], cwd=folder, env=environment, check=True)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--data", type=lambda text: Path(text).resolve())
    inputs.add_argument("--generated", action="store_true", help="make up the models and rows; measures no quality")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rows", nargs=2, type=int, metavar=("TRAIN", "TEST"))
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--only", default="", help="only the scripts whose name holds this text, such as 'batch 8'")
    parser.add_argument("--short", action="store_true", help="four pairs of scripts, for one epoch")
    parser.add_argument("--rounds", type=int, default=3, help="how often each script runs")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no run that is likely to end later")
    parser.add_argument("--profile", action="store_true", help="only profile the kit's steps on the first work")
    parser.add_argument("--download", action="store_true", help="only fetch the models")
    parser.add_argument("--random-weights", action="store_true", help="need no weights, and so measure no quality")
    return parser.parse_args()


def main() -> None:
    options = read_options()
    if options.download:
        for work in options.work:
            source = model_source(work)
            print(source.folder if options.random_weights else source.with_weights())
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the table is still printed
    hardware = detect_hardware({}, None)
    print(f"Device: {torch.cuda.get_device_name() if hardware.has_gpu else 'the CPU, and no GPU'}", flush=True)
    if options.profile:
        profile(options, hardware)
    else:
        compare(options, hardware)


if __name__ == "__main__":
    main()
