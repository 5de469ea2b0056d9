"""predict.py against `pipeline` at its best batch size, as whole processes, and its memory as the corpus grows."""

import argparse
import csv
import json
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.measure import KIT, RUN_SH, Measurement, measure, print_header, print_row, spread
from htctune.models.precision import detect_hardware
from htctune.models.source import ModelSource, find_model
from htctune.settings import Settings

NEW_TOKENS = 256


@dataclass
class Work:
    file: str
    text_column: str
    label_column: str | None  # None for a model that generates, which is taken as it comes
    rows: int
    batch_sizes: tuple[int, ...]  # that `pipeline` may choose from


WORK = {
    "imdb": Work("imdb_train.tsv", "Text", "Sentiment", 600, (1, 2, 8)),
    "banking77": Work("banking77_train.csv", "text", "category", 5000, (4, 8, 16, 64)),
    "gsm8k": Work("gsm8k_test.jsonl", "question", None, 256, (32, 64, 128)),
}


def write_corpus(work: Work, data: Path, rows: int, target: Path) -> Path:
    """In a seeded random order, as a corpus comes. Beyond the file's own rows, numbered copies follow."""
    with (data / work.file).open(encoding="utf-8") as file:
        if work.file.endswith(".jsonl"):
            table = list(map(json.loads, file))
        else:
            table = list(csv.DictReader(file, delimiter="\t" if work.file.endswith(".tsv") else ","))
    random.Random(0).shuffle(table)
    lines = ({"id": index, "text": table[index % len(table)][work.text_column]} for index in range(rows))
    target.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return target


def model_for(work: Work, data: Path, folder: Path) -> Path:
    if work.label_column is None:
        return _writer().with_weights()
    flags = f"--text_column {work.text_column} --label_column {work.label_column} --max_steps 10 --validation_share 0"
    measure([RUN_SH, "model", "--train_file", str(data / work.file), *flags.split()], folder)
    return folder / "results/model/model"


def run_kit(work: Work, model: Path, corpus: Path) -> tuple[Measurement, list[dict]]:
    flags = ["--model_name_or_path", str(model), "--input_file", str(corpus), "--output_format", "jsonl"]
    flags += [] if work.label_column else ["--max_new_tokens", str(NEW_TOKENS)]
    with tempfile.TemporaryDirectory() as name:
        process = measure([RUN_SH, "kit", *flags], Path(name), HTCTUNE_SCRIPT=str(KIT / "predict.py"))
        return process, _read(Path(name, "results/kit/predictions/part-0001.jsonl"))


def run_pipeline(work: Work, model: Path, corpus: Path, batch_size: int) -> tuple[Measurement, list[dict]]:
    words = [KIT / "benchmarks/pipeline_rival.py", model, corpus, "answers.jsonl", batch_size]
    if not work.label_column:  # left to itself, pipeline would compute in bf16 where the processor only emulates it
        words += [NEW_TOKENS, "bfloat16" if detect_hardware({}, _writer()).precision == "bf16" else "float32"]
    with tempfile.TemporaryDirectory() as name:
        return measure([sys.executable, "-P", *map(str, words)], Path(name)), _read(Path(name, "answers.jsonl"))


def agreement(ours: list[dict], theirs: list[dict]) -> str:
    pairs = list(zip(ours, theirs, strict=True))
    same = sum(one["prediction"] == other["prediction"] for one, other in pairs)
    gap = max(abs(one.get("score", 0) - other.get("score", 0)) for one, other in pairs)
    return f"{same:,} of {len(pairs):,}" + (f", scores within {gap:.0e}" if gap else "")


def compare(name: str, options: argparse.Namespace, folder: Path) -> list[list[str]]:
    work = WORK[name]
    model = model_for(work, options.data, folder)
    corpus = write_corpus(work, options.data, options.rows or work.rows, folder / "corpus.jsonl")
    half = write_corpus(work, options.data, (options.rows or work.rows) // 2, folder / "half.jsonl")
    trials = {size: run_pipeline(work, model, half, size) for size in options.batch_sizes or work.batch_sizes}
    best = min(trials, key=lambda size: trials[size][0].seconds)
    for size, (process, answers) in trials.items():
        print(
            f"{name}, pipeline at {size}: {process.seconds:.1f} s; as at {best}: {agreement(answers, trials[best][1])}"
        )

    runs: dict[str, list[Measurement]] = {f"pipeline, batch {best}": [], "kit": []}
    theirs, ours = runs.values()
    for _ in range(options.rounds):
        process, their_answers = run_pipeline(work, model, corpus, best)
        theirs.append(process)
        process, answers = run_kit(work, model, corpus)
        ours.append(process)
        print(f"{name}: pipeline {theirs[-1].seconds:.1f} s, kit {process.seconds:.1f} s", flush=True)
    speed_up = median(run.seconds for run in theirs) / median(run.seconds for run in ours)
    ends = [["", ""], [agreement(answers, their_answers), f"{speed_up:.2f}"]]
    return [
        [name, script, spread([run.seconds for run in each]), _memory(each), *end]
        for (script, each), end in zip(runs.items(), ends, strict=True)
    ]


def grow(options: argparse.Namespace, folder: Path) -> list[list[str]]:
    work = WORK["banking77"]
    model, lines = model_for(work, options.data, folder), []
    for rows in (options.rows or work.rows, 10 * (options.rows or work.rows)):
        process, _ = run_kit(work, model, write_corpus(work, options.data, rows, folder / "corpus.jsonl"))
        lines.append([f"banking77, {rows:,} rows", "kit", f"{process.seconds:.1f} s", _memory([process]), "", ""])
    return lines


def _writer() -> ModelSource:
    return find_model(Settings("benchmark", model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct"), {})


def _memory(runs: list[Measurement]) -> str:
    return f"{median(run.private_bytes for run in runs) / 1e9:.2f} GB"


def _read(path: Path) -> list[dict]:
    return list(map(json.loads, path.read_bytes().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--work", nargs="+", choices=[*WORK, "memory"], default=[*WORK, "memory"])
    parser.add_argument("--rows", type=int)
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="those that pipeline is tried with")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    print_header("Work", "Script", "Time", "Peak memory", "Same predictions", "Speed-up")
    for name in options.work:
        with tempfile.TemporaryDirectory() as folder:
            lines = grow(options, Path(folder)) if name == "memory" else compare(name, options, Path(folder))
        for line in lines:
            print_row(*line)


if __name__ == "__main__":
    main()
