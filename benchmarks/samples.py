"""Seeded samples of the public data, as a file to train on and a file to test on."""

import csv
import itertools
import json
import random
from pathlib import Path

EMOTIONS = ["anger", "disgust", "fear", "joy", "neutral", "sadness", "surprise"]


def table(path: Path, **columns: str) -> list[dict]:
    with path.open(encoding="utf-8", newline="") as file:
        return [{name: row[column] for name, column in columns.items()} for row in csv.DictReader(file)]


def emotions(data: Path) -> list[dict]:
    with (data / "goemotions_ekman_train.tsv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="\t"))
    return [{"text": text, "label": [EMOTIONS[int(each)] for each in numbers.split(",")]} for text, numbers, _ in rows]


def entities(data: Path) -> list[dict]:
    lines = (data / "wnut17_train.conll").read_text(encoding="utf-8").split("\n")
    sentences = (list(words) for is_word, words in itertools.groupby(map(str.split, lines), bool) if is_word)
    return [{"tokens": [each[0] for each in words], "tags": [each[-1] for each in words]} for words in sentences]


def descriptions(data: Path) -> list[dict]:
    """Keeps one description of each restaurant record."""
    rows = [row for name in ("dev", "test") for row in table(data / f"e2e_{name}.csv", prompt="mr", completion="ref")]
    return list({row["prompt"]: row for row in rows}.values())


READERS = {
    "news": lambda data: table(data / "nyt_topics.csv", text="text", label="topic"),
    "bills": lambda data: table(data / "congress_bills.csv", text="text", label="topic"),
    "banking": lambda data: table(data / "banking77_train.csv", text="text", label="category"),
    "banking test": lambda data: table(data / "banking77_test.csv", text="text", label="category"),
    "emotion": lambda data: [row | {"label": row["label"][0]} for row in emotions(data) if len(row["label"]) == 1],
    "emotions": emotions,
    "valence": lambda data: table(data / "emobank.csv", text="text", label="V"),
    "entities": entities,
    "descriptions": descriptions,
}


def draw(name: str, data: Path, rows: int | None, test_rows: int, seed: int) -> tuple[list[dict], list[dict]]:
    """Draws the training and the test rows. With `rows` None, it takes the data set's own two files.

    No test row has a text that the training rows have, or a class that they lack.
    """
    pool = READERS[name](data)
    if rows is None:
        return pool, READERS[f"{name} test"](data)
    random.Random(seed).shuffle(pool)
    train = pool[:rows]
    texts = {_text_of(row) for row in train}
    test = [row for row in pool[rows:] if _text_of(row) not in texts]
    if name in ("news", "bills", "banking", "emotion"):
        classes = {row["label"] for row in train}
        test = [row for row in test if row["label"] in classes]
    return train, test[:test_rows]


def write(rows: list[dict], path: Path) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _text_of(row: dict) -> str:
    return " ".join(str(next(iter(row.values()))).casefold().split())
