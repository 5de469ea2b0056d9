"""A job with no Trainer, and no torch: it counts the words of data/sample.csv, and survives any eviction."""

import argparse
import json
from collections import Counter
from pathlib import Path

import htctune


def main() -> None:
    job = htctune.start()
    argparse.ArgumentParser().parse_args()  # the flags that are left are yours to read, or to refuse
    lines = Path("data/sample.csv").read_text().splitlines()
    job.begin({"lines": len(lines)})  # a start with another value is refused

    counts: Counter[str] = Counter()
    if job.resume_from:
        counts.update(json.loads((job.resume_from / "counts.json").read_text()))

    def save(folder: Path) -> None:
        (folder / "counts.json").write_text(json.dumps(counts))

    for line in lines[job.step :]:
        counts.update(line.lower().split())
        job.end_step(save)  # saves when the clock or a signal says so

    save(job.results)
    job.finish(save, metrics={"eval_words": counts.total()})


if __name__ == "__main__":
    main()
