"""Scores a delivered folder as its user would, with nothing of the kit. Prints the scores as JSON.

python benchmarks/task_scores.py TASK FOLDER < ROWS_AS_JSON
"""

import itertools
import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import transformers


def multi_label(folder: str, rows: list[dict]) -> dict:
    from sklearn.metrics import f1_score

    classify = transformers.pipeline("text-classification", model=folder)
    answers = classify([row["text"] for row in rows], top_k=None, truncation=True, batch_size=16)
    labels = list(classify.model.config.id2label.values())
    scores = [{each["label"]: each["score"] for each in answer} for answer in answers]
    truths = [[label in row["label"] for label in labels] for row in rows]
    guesses = [[score[label] > 0.5 for label in labels] for score in scores]
    return {f"{kind}_f1": f1_score(truths, guesses, average=kind, zero_division=0) for kind in ("micro", "macro")}


def regression(folder: str, rows: list[dict]) -> dict:
    rate = transformers.pipeline("text-classification", model=folder)
    answers = rate([row["text"] for row in rows], truncation=True, batch_size=16)
    truths, guesses = np.array([[row["label"] for row in rows], [answer["score"] for answer in answers]])
    return {"mse": np.mean((truths - guesses) ** 2), "pearson": np.corrcoef(truths, guesses)[0, 1]}


def token_classification(folder: str, rows: list[dict]) -> dict:
    find = transformers.pipeline("token-classification", model=folder, ignore_labels=[])
    right = guessed = true = 0
    for row, pieces in zip(rows, find([" ".join(row["tokens"]) for row in rows], batch_size=16), strict=True):
        starts = itertools.accumulate((len(word) + 1 for word in row["tokens"][:-1]), initial=0)
        tags = [next((piece["entity"] for piece in pieces if piece["end"] > start), "O") for start in starts]
        truths, guesses = entities(row["tags"]), entities(tags)
        right, guessed, true = right + len(truths & guesses), guessed + len(guesses), true + len(truths)
    return {"f1": 2 * right / (guessed + true)}


def entities(tags: list[str]) -> set:
    """The first word, the length and the kind of each."""
    text = "".join(f"{tag} " for tag in tags)
    runs = re.finditer(r"[BI]-(\S+) (?:I-\1 )*", text)
    return {(text.count(" ", 0, run.start()), run[0].count(" "), run[1]) for run in runs}


def seq2seq(folder: str, rows: list[dict]) -> dict:
    from sacrebleu import corpus_chrf

    references = defaultdict(list)
    for row in rows:
        references[row["prompt"]].append(row["completion"])
    prompts = list(references)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    ids = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=80, use_cache=True)
    streams = list(itertools.zip_longest(*(references[prompt] for prompt in prompts)))
    return {"chrf": corpus_chrf(tokenizer.batch_decode(ids, skip_special_tokens=True), streams).score}


SCORERS = {scorer.__name__: scorer for scorer in (multi_label, regression, token_classification, seq2seq)}


def in_a_new_process(task: str, folder: Path, rows: list[dict]) -> dict[str, float]:
    command = [sys.executable, "-P", __file__, task, folder]
    return json.loads(subprocess.check_output(command, input=json.dumps(rows), text=True))


if __name__ == "__main__":
    print(json.dumps(SCORERS[sys.argv[1]](sys.argv[2], json.load(sys.stdin))))
