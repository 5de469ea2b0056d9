"""A stock Trainer for each task, as an expert sets it: dynamic padding, rows grouped by length, half precision.
Each new head starts at the labels' mean or frequencies, as the kit's does.

python benchmarks/task_rivals.py TASK MODEL TRAIN_FILE VALIDATION_FILE ARGUMENTS_AS_JSON
"""

import json
import statistics
import sys
from collections import Counter
from pathlib import Path

import torch
import transformers
from datasets import Dataset


def multi_label(name: str, tokenizer, train: Dataset) -> tuple:
    labels = sorted({label for row in train["label"] for label in row})

    def encode(rows: dict) -> dict:
        marks = [[float(label in row) for label in labels] for row in rows["label"]]
        return {**tokenizer(rows["text"], truncation=True), "labels": marks}

    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, id2label=dict(enumerate(labels)), problem_type="multi_label_classification"
    )
    shares = torch.tensor([statistics.mean(label in row for row in train["label"]) for label in labels])
    model.classifier.bias.data = shares.logit()
    return model, encode, transformers.DataCollatorWithPadding(tokenizer)


def regression(name: str, tokenizer, train: Dataset) -> tuple:
    def encode(rows: dict) -> dict:
        return {**tokenizer(rows["text"], truncation=True), "labels": rows["label"]}

    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=1, problem_type="regression"
    )
    torch.nn.init.constant_(model.classifier.bias, statistics.mean(train["label"]))
    return model, encode, transformers.DataCollatorWithPadding(tokenizer)


def token_classification(name: str, tokenizer, train: Dataset) -> tuple:
    tags = sorted({tag for row in train["tags"] for tag in row})

    def encode(rows: dict) -> dict:
        """Only the first piece of a word is trained."""
        tokens = tokenizer(rows["tokens"], is_split_into_words=True, truncation=True)
        labels = []
        for index, row in enumerate(rows["tags"]):
            words = tokens.word_ids(index)
            pairs = zip(words, [None, *words], strict=False)
            labels.append([-100 if word in (None, last) else tags.index(row[word]) for word, last in pairs])
        return {**tokens, "labels": labels}

    model = transformers.AutoModelForTokenClassification.from_pretrained(name, id2label=dict(enumerate(tags)))
    counts = Counter(tag for row in train["tags"] for tag in row)
    model.classifier.bias.data = torch.tensor([counts[tag] / counts.total() for tag in tags]).log()
    return model, encode, transformers.DataCollatorForTokenClassification(tokenizer)


def seq2seq(name: str, tokenizer, train: Dataset) -> tuple:
    def encode(rows: dict) -> dict:
        return tokenizer(rows["prompt"], text_target=rows["completion"], truncation=True)

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    return model, encode, transformers.DataCollatorForSeq2Seq(tokenizer, model)


RIVALS = {rival.__name__: rival for rival in (multi_label, regression, token_classification, seq2seq)}


def main(task: str, name: str, train_file: str, validation_file: str, arguments: str) -> None:
    args = transformers.TrainingArguments(
        "model",
        train_sampling_strategy="group_by_length",
        per_device_eval_batch_size=32,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        **json.loads(arguments),
    )
    transformers.set_seed(args.seed)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as the kit does
    splits = [Dataset.from_json(train_file), Dataset.from_json(validation_file)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, encode, collator = RIVALS[task](name, tokenizer, splits[0])
    train, validation = (rows.map(encode, batched=True, remove_columns=rows.column_names) for rows in splits)
    trainer = transformers.Trainer(model, args, collator, train, validation, processing_class=tokenizer)
    metrics = trainer.train().metrics | trainer.evaluate()
    trainer.save_model()
    Path("metrics.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main(*sys.argv[1:])
