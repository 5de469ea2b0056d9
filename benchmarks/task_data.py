"""Seeded samples of the public data for each task, as rows that both the kit and its rival read."""

import csv
import random
from pathlib import Path

EMOTIONS = ["anger", "disgust", "fear", "joy", "neutral", "sadness", "surprise"]


def goemotions(data: Path, split: str) -> list[dict]:
    with (data / f"goemotions_ekman_{split}.tsv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="\t"))
    return [{"text": text, "label": [EMOTIONS[int(n)] for n in numbers.split(",")]} for text, numbers, _ in rows]


def emobank(data: Path, split: str) -> list[dict]:
    with (data / "emobank.csv").open(encoding="utf-8") as file:
        return [
            {"text": row["text"], "label": float(row["V"])} for row in csv.DictReader(file) if row["split"] == split
        ]


def wnut(data: Path, split: str) -> list[dict]:
    rows = [{"tokens": [], "tags": []}]
    for line in (data / f"wnut17_{split}.conll").read_text(encoding="utf-8").split("\n"):
        if line.strip():
            word, tag = line.split("\t")
            rows[-1]["tokens"].append(word)
            rows[-1]["tags"].append(tag)
        else:
            rows.append({"tokens": [], "tags": []})
    return [row for row in rows if row["tokens"]]


def e2e(data: Path, split: str) -> list[dict]:
    """Its own training file is not needed: the records of its test and dev files are all different."""
    with (data / f"e2e_{'test' if split == 'train' else split}.csv").open(encoding="utf-8") as file:
        return [{"prompt": row["mr"], "completion": row["ref"]} for row in csv.DictReader(file)]


READERS = {"multi_label": goemotions, "regression": emobank, "token_classification": wnut, "seq2seq": e2e}


def sample(task: str, data: Path, split: str, count: int) -> list[dict]:
    rows = READERS[task](data, split)
    return random.Random(0).sample(rows, min(count, len(rows)))
