"""What a run delivers with no flag but its files, against linear models and against Trainer's own defaults."""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from benchmarks import samples
from benchmarks.linear_rivals import macro_f1s
from benchmarks.measure import RUN_SH, measure, print_header, print_row

STOCK = "--num_train_epochs 3 --learning_rate 5e-5 --warmup_steps 0"
DISTILBERT = "--model_name_or_path distilbert/distilbert-base-uncased"
ROBERTA = "--model_name_or_path FacebookAI/roberta-base"


@dataclass
class Work:
    sample: str
    rows: int | None
    flags: str = ""
    metric: str = "test_macro_f1"
    seeds: int = 3
    test_rows: int = 600
    stock_flags: str | None = None  # for a second run; without them, the rivals are the linear models


WORKS = {
    "news": Work("news", 500),
    "bills": Work("bills", 600),
    "banking": Work("banking", 1000),
    "emotion": Work("emotion", 600),
    "banking-all": Work("banking", None, metric="test_accuracy", seeds=1),
    "banking-distilbert": Work("banking", 1000, DISTILBERT),
    "emotion-distilbert": Work("emotion", 600, DISTILBERT),
    "banking-roberta": Work("banking", 1000, ROBERTA),
    "emotion-roberta": Work("emotion", 600, ROBERTA),
    "multi_label": Work("emotions", 600, "--task multi_label", "test_micro_f1", 1, 600, f"{STOCK} --fit_head false"),
    "regression": Work("valence", 500, "--task regression", "test_pearson", 1, 600, STOCK),
    "token_classification": Work("entities", 300, "--task token_classification", "test_f1", 1, 400, STOCK),
    "seq2seq": Work("descriptions", 70, "--task seq2seq", "test_chrf", 1, 100, STOCK),
    "causal": Work("descriptions", 100, "--task causal --validation_share 0.4", "eval_loss", 1, 0, STOCK),
}


def score_of_kit(work: Work, seed: int, flags: str, data: Path, folder: Path) -> float:
    """Trains and tests in a process of its own, unless the folder has that run's record."""
    record = folder / "results/kit/run.json"
    if not (record.exists() and json.loads(record.read_text())["state"] == "finished"):
        folder.mkdir(parents=True, exist_ok=True)
        train, test = samples.draw(work.sample, data, work.rows, work.test_rows, seed)
        samples.write(train, folder / "train.jsonl")
        samples.write(test, folder / "test.jsonl")
        words = (
            f"kit --train_file train.jsonl {'--test_file test.jsonl' * bool(test)} --seed {seed} {work.flags} {flags}"
        )
        measure([RUN_SH, *words.split()], folder, OMP_NUM_THREADS="1")
        for large in [*record.parent.glob("*.tar"), *record.parent.glob("model/*.safetensors")]:
            large.unlink()
    return json.loads(record.read_text())["metrics"][work.metric]


def scores_of_rivals(work: Work, seed: int, data: Path, folder: Path) -> dict[str, float]:
    path = folder / f"rivals-{work.sample}-{work.rows}-{seed}.json"
    if not path.exists():
        path.write_text(json.dumps(macro_f1s(*samples.draw(work.sample, data, work.rows, work.test_rows, seed))))
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--folder", type=Path, default=Path("results/quality"), help="Its finished runs are reused.")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="How many runs go side by side.")
    options = parser.parse_args()
    data, folder = options.data.resolve(), options.folder.resolve()

    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            (name, kind, seed): pool.submit(score_of_kit, work, seed, flags, data, folder / f"{name}-{kind}-{seed}")
            for name, work in ((name, WORKS[name]) for name in options.work)
            for kind, flags in {"kit": "", "stock": work.stock_flags}.items()
            for seed in range(work.seeds)
            if flags is not None
        }
    print_header("Work", "Rows", "Score", "No flags", "Each seed", "Trainer's defaults", "TF-IDF", "Frozen embeddings")
    for name in options.work:
        work, seeds = WORKS[name], range(WORKS[name].seeds)
        own = [runs[name, "kit", seed].result() for seed in seeds]
        stock = f"{mean(runs[name, 'stock', seed].result() for seed in seeds):.3f}" if work.stock_flags else ""
        rivals = [scores_of_rivals(work, seed, data, folder) for seed in seeds if work.metric == "test_macro_f1"]
        linear = [f"{mean(each[rival] for each in rivals):.3f}" for rival in rivals[0]] if rivals else ["", ""]
        each_seed = ", ".join(f"{score:.3f}" for score in own)
        print_row(name, work.rows or "all", work.metric, f"{mean(own):.3f}", each_seed, stock, *linear)


if __name__ == "__main__":
    main()
