"""`job.map` with a function that does nothing, and its examples against their rivals, as whole processes."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy
import pandas

from benchmarks.measure import KIT, RUN_SH, Measurement, measure, print_header, print_row, spread
from benchmarks.prediction import WORK, write_corpus

ENCODER, WRITER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
CODEBOOK = """\
You sort the messages that customers send to a bank. Read the codebook, and answer with one label and nothing else.

Cards: The message is about a physical or virtual card itself. That includes ordering one, its delivery, using it, \
its PIN, its expiry, and a card that is lost, stolen, damaged or kept by a machine. A payment that was made with a \
card does not belong here.

Payments: The message is about buying something. That includes a payment that was declined, is still pending, was \
charged twice or is not recognised, and it includes refunds, direct debits and the fees for any of those.

Transfers: The message is about moving money between accounts. That includes topping up, sending money to someone, \
receiving a salary, how long a transfer takes, and cancelling one.

Cash: The message is about notes and coins. That includes withdrawing them, finding a machine, a wrong amount, \
and paying cash or a cheque in.

Account: The message is about anything else, such as proving an identity, changing personal details, a forgotten \
passcode, exchange rates, the countries that are served, age limits, or closing the account.

If two labels fit, choose the one for what the customer wants done. Do not guess at facts that the message leaves out.

Message: {text}"""


def run_kit(script: str, corpus: Path, *flags: str) -> Measurement:
    shutil.rmtree(corpus.parent / "results", ignore_errors=True)
    return measure(
        [RUN_SH, "kit", "--input_file", str(corpus), *flags], corpus.parent, HTCTUNE_SCRIPT=str(KIT / script)
    )


def run_rival(work: str, model: str, corpus: Path, *options: str) -> Measurement:
    words = [str(KIT / "benchmarks/map_rivals.py"), work, model, str(corpus), "theirs.npy", *options]
    return measure([sys.executable, "-P", *words], corpus.parent)


def alternate(work: str, rows: int, scripts: dict[str, Callable[[], Measurement]], rounds: int) -> None:
    results = [[run() for run in scripts.values()] for _ in range(rounds)]
    for name, runs in zip(scripts, zip(*results, strict=True), strict=True):
        seconds, memory = [run.seconds for run in runs], median(run.private_bytes for run in runs)
        print_row(work, f"{rows:,}", name, spread(seconds), f"{rows / median(seconds):,.1f}", f"{memory / 1e6:,.0f} MB")


def nothing(data: Path, folder: Path, rounds: int) -> None:
    for rows in (100_000, 1_000_000):
        corpus = folder / "corpus.csv"
        pandas.read_json(write_corpus(WORK["banking77"], data, rows, folder / "a.jsonl"), lines=True).to_csv(
            corpus, index=False
        )
        alternate("nothing", rows, {"kit": lambda path=corpus: run_kit("benchmarks/map_nothing.py", path)}, rounds)


def embed(data: Path, folder: Path, rounds: int, rows: int = 10_000) -> None:
    corpus = write_corpus(WORK["banking77"], data, rows, folder / "corpus.jsonl")
    scripts = {"encode": lambda: run_rival("embed", ENCODER, corpus)}
    scripts["kit"] = lambda: run_kit("examples/embed.py", corpus, "--output_format", "parquet")
    alternate("embed", rows, scripts, rounds)
    ours = numpy.stack(pandas.read_parquet(folder / "results/kit/predictions")["embedding"])
    print(f"The embeddings differ by at most {abs(ours - numpy.load(folder / 'theirs.npy')).max():.0e}.")


def label(data: Path, folder: Path, rounds: int, rows: int = 64) -> None:
    (folder / "codebook.txt").write_text(CODEBOOK)
    few = write_corpus(WORK["banking77"], data, 8, folder / "few.jsonl")
    best = min(("1", "8"), key=lambda size: run_rival("label", WRITER, few, size).seconds)
    corpus = write_corpus(WORK["banking77"], data, rows, folder / "corpus.jsonl")
    flags = ["--prompt_file", "codebook.txt", "--choices", "Cards,Payments,Transfers,Cash,Account"]
    scripts = {f"pipeline, batch {best}": lambda: run_rival("label", WRITER, corpus, best)}
    scripts["kit"] = lambda: run_kit("examples/label_by_prompt.py", corpus, *flags)
    alternate("label", rows, scripts, rounds)


def main() -> None:
    works = {work.__name__: work for work in (nothing, embed, label)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--work", nargs="+", choices=works, default=list(works))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_header("Work", "Rows", "Script", "Time", "Rows a second", "Peak memory")
    for name in options.work:
        with tempfile.TemporaryDirectory() as folder:
            works[name](options.data, Path(folder), options.rounds)


if __name__ == "__main__":
    main()
