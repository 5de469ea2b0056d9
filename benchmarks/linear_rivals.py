"""What a fine-tuned classifier has to beat: the kit's TF-IDF baseline, and a linear model on frozen embeddings."""

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from transformers import AutoModel, AutoTokenizer

from htctune.data.examples import Example
from htctune.predict.baseline import Baseline

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def macro_f1s(train: list[dict], test: list[dict]) -> dict[str, float]:
    """Both rivals train on all rows, where the kit holds a tenth out."""
    texts, labels = ([[row[name] for row in rows] for rows in (train, test)] for name in ("text", "label"))
    examples = [[Example("", text) for text in each] for each in texts]
    tfidf = Baseline(zip(examples[0], labels[0], strict=True), len(set(labels[0])))
    frozen = LogisticRegression(C=10, class_weight="balanced", max_iter=1000).fit(embed(texts[0]), labels[0])
    predictions = {
        "TF-IDF": [each["prediction"] for each in tfidf.predict(examples[1])],
        "Frozen embeddings": frozen.predict(embed(texts[1])),
    }
    return {name: f1_score(labels[1], each, average="macro") for name, each in predictions.items()}


@torch.no_grad()
def embed(texts: list[str]) -> torch.Tensor:
    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    embeddings = torch.empty(len(texts), model.config.hidden_size)
    for rows in torch.tensor(list(map(len, texts))).argsort().split(32):
        batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        embeddings[rows] = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(embeddings)
