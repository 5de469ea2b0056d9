"""Scores delivered models with nothing of the kit. Reads [[task, folder, rows], ...], and prints each one's scores."""

import json
import sys

import sacrebleu
import transformers
from scipy import stats
from seqscore.scoring import score_label_sequences
from sklearn import metrics


def classification(folder, rows):
    classify = transformers.pipeline("text-classification", model=folder)
    guesses = [answer["label"] for answer in classify([row["text"] for row in rows], truncation=True)]
    truths = [row["label"] for row in rows]
    f1 = metrics.f1_score(truths, guesses, average="macro")
    return guesses, {"accuracy": metrics.accuracy_score(truths, guesses), "macro_f1": f1}


def multi_label(folder, rows):
    classify = transformers.pipeline("text-classification", model=folder)
    labels = list(classify.model.config.id2label.values())
    answers = classify([row["text"] for row in rows], top_k=None, truncation=True)
    guesses = [sorted(each["label"] for each in answer if each["score"] > 0.5) for answer in answers]
    sides = [[[label in each for label in labels] for each in side] for side in ([r["label"] for r in rows], guesses)]
    return guesses, {f"{kind}_f1": metrics.f1_score(*sides, average=kind) for kind in ("micro", "macro")}


def regression(folder, rows):
    rate = transformers.pipeline("text-classification", model=folder)
    guesses = [answer["score"] for answer in rate([row["text"] for row in rows], truncation=True)]
    both = [row["label"] for row in rows], guesses
    errors = {"mse": metrics.mean_squared_error(*both), "mae": metrics.mean_absolute_error(*both)}
    return guesses, errors | {"pearson": stats.pearsonr(*both)[0], "spearman": stats.spearmanr(*both)[0]}


def token_classification(folder, rows):
    find = transformers.pipeline("token-classification", model=folder, ignore_labels=[])
    guesses = []
    for row in rows:
        pieces, words = find(" ".join(row["tokens"])), row["tokens"]
        starts = [len(" ".join([*words[:index], ""])) for index in range(len(words))]
        guesses.append([next(piece["entity"] for piece in pieces if piece["end"] > start) for start in starts])
    score, _ = score_label_sequences(guesses, [row["tags"] for row in rows], "BIO", repair="conlleval")
    return None, {"f1": score.f1, "precision": score.precision, "recall": score.recall}


def seq2seq(folder, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    answers = [model.generate(**tokenizer(row["prompt"], truncation=True, return_tensors="pt"))[0] for row in rows]
    return written(tokenizer.batch_decode(answers, skip_special_tokens=True), rows)


def causal(folder, rows):
    write = transformers.pipeline("text-generation", model=folder, tokenizer=folder)
    options = {"do_sample": False, "max_new_tokens": 40, "clean_up_tokenization_spaces": False}
    answers = [write([{"role": "user", "content": row["prompt"]}], **options) for row in rows]
    return written([answer[0]["generated_text"][-1]["content"] for answer in answers], rows)


def written(guesses, rows):
    truths = [row["completion"] for row in rows]
    matches = [guess.strip() == truth for guess, truth in zip(guesses, truths, strict=True)]
    return guesses, {"exact_match": sum(matches) / len(rows), "chrf": sacrebleu.corpus_chrf(guesses, [truths]).score}


if __name__ == "__main__":
    print(json.dumps([globals()[task](folder, rows) for task, folder, rows in json.load(sys.stdin)]))
