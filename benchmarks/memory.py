"""Peak private memory and time of whole runs, as the rows or the files grow tenfold."""

import argparse
import csv
import itertools
import tempfile
from pathlib import Path

from benchmarks.measure import RUN_SH, measure, print_header, print_row

FLAGS = "--max_steps 2 --batch_size 4 --validation_share 0.0001"


def write_shards(reviews: list[dict], rows: int, shards: int, folder: Path) -> int:
    """Numbers make each row unique. Returns the size in bytes."""
    numbered = ((f"{number} {row['Text']}", row["Sentiment"]) for number, row in enumerate(itertools.cycle(reviews)))
    for shard in range(shards):
        with (folder / f"{shard:04}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *itertools.islice(numbered, rows // shards)])
    return sum(path.stat().st_size for path in folder.glob("*.csv"))


def write_documents(reviews: list[dict], rows: int, folder: Path) -> int:
    for number, row in zip(range(rows), itertools.cycle(reviews)):
        (folder / row["Sentiment"]).mkdir(parents=True, exist_ok=True)
        (folder / row["Sentiment"] / f"{number}.txt").write_text(f"{number} {row['Text']}")
    return sum(path.stat().st_size for path in folder.glob("*/*.txt"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    with (parser.parse_args().data / "imdb_train.tsv").open() as file:
        reviews = list(csv.DictReader(file, delimiter="\t"))

    print_header("Rows", "Files", "Size", "Time", "Peak private memory", "Started again")
    for rows, shards in [(30_000, 1), (300_000, 1), (300_000, 1000), (10_000, 10_000), (100_000, 100_000)]:
        with tempfile.TemporaryDirectory() as name:
            if shards == rows:
                data, size = "documents", write_documents(reviews, rows, Path(name, "documents"))
            else:
                data, size = "*.csv", write_shards(reviews, rows, shards, Path(name))
            command = [RUN_SH, "memory", "--train_file", data, *FLAGS.split()]
            # Under HTCondor this exits after one step, so that the second start shows what a restart costs.
            first = measure([*command, "--checkpoint_minutes", "0"], Path(name), expected=85, _CONDOR_SCRATCH_DIR=name)
            again = measure(command, Path(name))
        peak = max(first.private_bytes, again.private_bytes)
        cells = f"{size / 1e6:.0f} MB", f"{first.seconds:.0f} s", f"{peak / 1e6:.0f} MB", f"{again.seconds:.0f} s"
        print_row(f"{rows:,}", f"{shards:,}", *cells)


if __name__ == "__main__":
    main()
