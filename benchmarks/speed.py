"""The kit against stock Trainer and TRL: one epoch and one evaluation on the same rows, as whole processes.

With HF_HUB_OFFLINE=1 it needs no network, once --download has put the three models into HF_HOME.
"""

import argparse
import csv
import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import KIT, RUN_SH, measure, print_header, print_row
from htctune.settings import Settings
from htctune.sources import find_model
from htctune.worker.hardware import detect_hardware

# The model, and its rows for training and evaluation on a CPU and on a GPU.
WORK = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", (640, 128), (1707, 488)),
    "bert": ("google-bert/bert-base-cased", (96, 16), (1707, 488)),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", (160, 32), (2000, 256)),
}
CLASSIFY = "--batch_size 32 --learning_rate 1e-4"
CHAT = "--task causal --lora_rank 16 --prompt_column question --completion_column answer"


def write_rows(data: Path, is_chat: bool, split: str, count: int, folder: Path) -> str:
    with (data / (f"gsm8k_{split}.jsonl" if is_chat else f"imdb_{split}.tsv")).open() as file:
        if is_chat:
            rows = list(map(json.loads, file))
        else:
            rows = [{"text": row["Text"], "label": row["Sentiment"]} for row in csv.DictReader(file, delimiter="\t")]
    path = folder / f"{split}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in random.Random(0).sample(rows, count)))
    return str(path)


def compare(work: str, options: argparse.Namespace, folder: Path) -> None:
    hardware, is_chat = detect_hardware({}), work == "smollm"
    name, cpu_rows, gpu_rows = WORK[work]
    model = str(find_model(Settings("benchmark", model_name_or_path=name), {}).with_weights())
    counts = options.rows or (gpu_rows if hardware.has_gpu else cpu_rows)
    train, test = (
        write_rows(options.data, is_chat, *pair, folder) for pair in zip(("train", "test"), counts, strict=True)
    )

    def kit(precision: str, *extra: str) -> list[str]:
        flags = ["--model_name_or_path", model, "--train_file", train, "--validation_file", test, *extra]
        flags += ["--bf16", "false", "--fp16", "false"] if precision == "fp32" else []
        return [
            RUN_SH,
            "kit",
            "--start_over",
            "--num_train_epochs",
            "1",
            *flags,
            *(CHAT if is_chat else CLASSIFY).split(),
        ]

    def baseline(kind: str, precision: str) -> list[str]:
        return [sys.executable, str(KIT / "benchmarks/baselines.py"), kind, model, train, test, precision]

    best, rival = hardware.precision, "trl" if is_chat else "expert"
    contenders = {f"kit, {best}": kit(best), f"{rival}, {best}": baseline(rival, best)}
    if work == "minilm":
        contenders[f"kit, {best}, deterministic"] = kit(best, "--deterministic")
    if not is_chat:
        if best != "fp32" and not hardware.has_gpu:  # stands for a CPU without native bf16
            contenders |= {"kit, fp32": kit("fp32"), "expert, fp32": baseline("expert", "fp32")}
        contenders["example, fp32"] = baseline("example", "fp32")

    for contender, command in contenders.items():
        if contender.startswith(tuple(options.skip)):
            continue
        result = measure(command, folder, hardware.has_gpu)
        record = json.loads((folder / "results/kit/run.json").read_text())
        is_kit = contender.startswith("kit")
        metrics = record["metrics"] if is_kit else json.loads(result.output.splitlines()[-1])
        print_row(
            f"{work}, {counts[0]} rows",
            contender,
            f"{result.seconds:.1f} s",
            f"{record['data']['train']['tokens'] / result.seconds:,.0f}",
            f"{(result.gpu_bytes or result.private_bytes) / 1e9:.1f} GB",
            f"{metrics['eval_loss']:.3f}",
            "" if is_chat else f"{metrics['eval_accuracy']:.1%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rows", nargs=2, type=int, metavar=("TRAIN", "TEST"))
    parser.add_argument("--skip", nargs="+", default=[], help="contenders to leave out, by how their name begins")
    parser.add_argument("--download", action="store_true", help="only fetch the models")
    options = parser.parse_args()
    if options.download:
        for name, *_ in WORK.values():
            find_model(Settings("benchmark", model_name_or_path=name), {}).with_weights()
        return
    print_header("Work", "Script", "Time", "Tokens/s", "Peak memory", "Test loss", "Accuracy")
    for work in options.work:
        with tempfile.TemporaryDirectory() as folder:
            compare(work, options, Path(folder))


if __name__ == "__main__":
    main()
