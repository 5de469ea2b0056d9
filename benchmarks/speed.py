"""The kit against stock Trainer and TRL: training and one evaluation on the same rows, as whole processes.

With HF_HUB_OFFLINE=1 it needs no network, once --download has put the three models into HF_HOME.
"""

import argparse
import csv
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import transformers

from benchmarks.measure import KIT, RUN_SH, measure, print_header, print_row
from htctune.archive import peek
from htctune.settings import Settings
from htctune.sources import ModelSource, find_model
from htctune.worker.hardware import Hardware, detect_hardware

# The model, and its rows for training and evaluation on a CPU and on a GPU.
WORK = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", (800, 488), (1707, 488)),
    "bert": ("google-bert/bert-base-cased", (128, 32), (1707, 488)),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", (160, 32), (1000, 256)),
}
GPU_EPOCHS = 3  # in one, a fast card would mostly time the imports
# Further runs of the kit.
CPU_VARIANTS = {"minilm": ["--deterministic"]}
GPU_VARIANTS = {"bert": ["--deterministic", "--token_budget 4096"], "smollm": ["--deterministic"]}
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


def model_source(work: str) -> ModelSource:
    return find_model(Settings("benchmark", model_name_or_path=WORK[work][0]), {})


def model_folder(work: str, has_random_weights: bool, folder: Path) -> str:
    source = model_source(work)
    if not has_random_weights:
        return str(source.with_weights())
    copy = shutil.copytree(source.folder, folder / "model", ignore=shutil.ignore_patterns("*.safetensors*", "*.bin*"))
    kind = transformers.AutoModelForCausalLM if work == "smollm" else transformers.AutoModel
    transformers.set_seed(0)
    kind.from_config(transformers.AutoConfig.from_pretrained(copy)).save_pretrained(copy)
    return str(copy)


def contenders(work: str, hardware: Hardware, model: str, train: str, test: str, epochs: int) -> dict[str, list[str]]:
    def kit(precision: str, flags: str) -> list[str]:
        flags += " --bf16 false --fp16 false" if precision == "fp32" else ""
        flags += f" --start_over --num_train_epochs {epochs} --eval_strategy no"  # the last step is still evaluated
        files = ["--model_name_or_path", model, "--train_file", train, "--validation_file", test]
        return [RUN_SH, "kit", *files, *flags.split()]

    def baseline(kind: str, precision: str) -> list[str]:
        return [sys.executable, str(KIT / "benchmarks/baselines.py"), kind, model, train, test, precision, str(epochs)]

    best = hardware.precision
    if work == "smollm":
        name, flags = f"kit, {best}", LIKE_TRL
        commands = {name: kit(best, flags), f"TRL, {best}": baseline("trl", best)}
    else:
        name, flags, commands = f"kit, batch 32, {best}", LIKE_EXPERT, {}
        # On a CPU with native bf16, fp32 stands for one without.
        for precision in dict.fromkeys([best] if hardware.has_gpu else [best, "fp32"]):
            commands[f"kit, batch 32, {precision}"] = kit(precision, LIKE_EXPERT)
            commands[f"expert, batch 32, {precision}"] = baseline("expert", precision)
            commands[f"kit, batch 8, {precision}"] = kit(precision, LIKE_EXAMPLE)
        commands["example, batch 8, fp32"] = baseline("example", "fp32")
    for variant in (GPU_VARIANTS if hardware.has_gpu else CPU_VARIANTS).get(work, []):
        commands[f"{name}, {variant}"] = kit(best, f"{flags} {variant}")
    return commands


def kit_results(results: Path, epochs: int) -> tuple[dict[str, float], int]:
    """The metrics, and the number of real tokens that were trained on."""
    record = json.loads((results / "run.json").read_text())
    history = json.loads(peek(results / f"checkpoint-{record['step']}.tar", "trainer_state.json"))["log_history"]
    timings = next(event for event in history if "train_runtime" in event)
    return record["metrics"] | timings, epochs * record["data"]["train"]["tokens"]


def compare(work: str, options: argparse.Namespace, folder: Path) -> None:
    hardware, is_chat = detect_hardware({}), work == "smollm"
    _, cpu_rows, gpu_rows = WORK[work]
    counts = options.rows or (gpu_rows if hardware.has_gpu else cpu_rows)
    epochs = options.epochs or (GPU_EPOCHS if hardware.has_gpu else 1)
    train, test = (
        write_rows(options.data, is_chat, *pair, folder) for pair in zip(("train", "test"), counts, strict=True)
    )
    model, tokens = model_folder(work, options.random_weights, folder), 0
    for contender, command in contenders(work, hardware, model, train, test, epochs).items():
        if options.only not in contender:
            continue
        result = measure(command, folder, hardware.has_gpu)
        if "kit" in contender:
            metrics, tokens = kit_results(folder / "results/kit", epochs)
        else:
            metrics = json.loads((folder / "metrics.json").read_text())
        has_quality = not options.random_weights
        print_row(
            f"{work}, {epochs} x {counts[0]} rows",
            contender,
            f"{result.seconds:.1f} s",
            f"{metrics['train_runtime']:.1f} s",
            f"{tokens / result.seconds:,.0f}" if tokens else "",
            f"{(result.gpu_bytes or result.private_bytes) / 1e9:.1f} GB",
            f"{metrics['eval_loss']:.3f}" if has_quality else "",
            f"{metrics['eval_accuracy']:.1%}" if has_quality and not is_chat else "",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rows", nargs=2, type=int, metavar=("TRAIN", "TEST"))
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--only", default="", help="only the scripts whose name holds this text, such as 'batch 8'")
    parser.add_argument("--download", action="store_true", help="only fetch the models")
    parser.add_argument("--random-weights", action="store_true", help="need no weights, and so measure no quality")
    options = parser.parse_args()
    if options.download:
        for work in options.work:
            source = model_source(work)
            print(source.folder if options.random_weights else source.with_weights())
        return
    print_header("Work", "Script", "Time", "Training alone", "Tokens/s", "Peak memory", "Test loss", "Accuracy")
    for work in options.work:
        with tempfile.TemporaryDirectory() as folder:
            compare(work, options, Path(folder))


if __name__ == "__main__":
    main()
