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
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", (1707, 488), (1707, 488)),
    "bert": ("google-bert/bert-base-cased", (128, 32), (1707, 488)),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", (160, 32), (2000, 256)),
}
# The kit takes each rival's batch size and learning rate, so that their quality can be compared.
LIKE_EXAMPLE = "--batch_size 8"
LIKE_EXPERT = "--batch_size 32 --learning_rate 1e-4"
LIKE_TRL = "--task causal --lora_rank 16 --prompt_column question --completion_column answer"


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

    def kit(precision: str, flags: str) -> list[str]:
        flags += " --bf16 false --fp16 false" if precision == "fp32" else ""
        files = ["--model_name_or_path", model, "--train_file", train, "--validation_file", test]
        return [RUN_SH, "kit", "--start_over", "--num_train_epochs", "1", *files, *flags.split()]

    def baseline(kind: str, precision: str) -> list[str]:
        return [sys.executable, str(KIT / "benchmarks/baselines.py"), kind, model, train, test, precision]

    best = hardware.precision
    if is_chat:
        contenders = {f"kit, {best}": kit(best, LIKE_TRL), f"TRL, {best}": baseline("trl", best)}
    else:
        contenders = {}
        # On a CPU with native bf16, fp32 stands for one without.
        for precision in dict.fromkeys([best] if hardware.has_gpu else [best, "fp32"]):
            contenders[f"kit, batch 32, {precision}"] = kit(precision, LIKE_EXPERT)
            contenders[f"expert, batch 32, {precision}"] = baseline("expert", precision)
            contenders[f"kit, batch 8, {precision}"] = kit(precision, LIKE_EXAMPLE)
        contenders["example, batch 8, fp32"] = baseline("example", "fp32")
    if work == "minilm":
        contenders[f"deterministic kit, batch 32, {best}"] = kit(best, f"{LIKE_EXPERT} --deterministic")

    for contender, command in contenders.items():
        if options.only not in contender:
            continue
        result = measure(command, folder, hardware.has_gpu)
        record = json.loads((folder / "results/kit/run.json").read_text())
        is_kit = "kit" in contender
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
    parser.add_argument("--only", default="", help="only the scripts whose name holds this text, such as 'batch 8'")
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
