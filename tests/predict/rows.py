"""The bundled samples as rows, and what a prediction has written."""

import csv
import json

import pyarrow.parquet

from tests.harness import KIT

BATCH = "htctune.predict.predictor:Predictor._if_it_fits"


def read_table(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def predictions(results):
    return [row for path in sorted((results / "predictions").iterdir()) for row in read_table(path)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


def near_copies(rows):
    """Tiny models learn only by heart, and exact copies of the training rows are never scored."""
    endings = {"text": ".", "prompt": ".", "tokens": ["."], "tags": ["O"]}
    return [{name: row[name] + endings[name] if name in endings else row[name] for name in row} for row in rows]


def near_copy(path, folder):
    return write_csv(folder / f"near-{path.name}", near_copies(read_table(path)))


def _sentences():
    for block in (KIT / "data/names.conll").read_text().strip().split("\n\n"):
        words, tags = zip(*(line.split("\t") for line in block.splitlines()), strict=True)
        yield {"tokens": list(words), "tags": list(tags)}


ROWS = {
    "classification": read_table(KIT / "data/sample.csv"),
    "multi_label": [
        row | {"label": list(filter(None, row["label"].split(";")))} for row in read_table(KIT / "data/requests.csv")
    ],
    "regression": [row | {"label": float(row["label"])} for row in read_table(KIT / "data/minutes.csv")],
    "token_classification": list(_sentences()),
    "seq2seq": read_table(KIT / "data/notices.csv"),
    "causal": [{"prompt": row["text"], "completion": row["label"]} for row in read_table(KIT / "data/sample.csv")],
}
TEXTS = [row["text"] for row in ROWS["classification"]]


def corpus(rows):
    """With ids that are no numbers, texts of many lengths, and now and then none."""
    texts = [" ".join(TEXTS[(index * 7 + more) % len(TEXTS)] for more in range(index % 4)) for index in range(rows)]
    return [{"id": f"{index:05}", "text": text} for index, text in enumerate(texts)]
