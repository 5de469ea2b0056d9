"""What a fine-tuned classifier has to beat: logistic regression on TF-IDF, and on MiniLM's frozen embeddings."""

import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from transformers import AutoModel, AutoTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def macro_f1s(train: list[dict], test: list[dict]) -> dict[str, float]:
    """Both rivals train on all rows, where the kit holds a tenth out."""
    texts, labels = ([[row[name] for row in rows] for rows in (train, test)] for name in ("text", "label"))
    tfidf = TfidfVectorizer(sublinear_tf=True).fit(texts[0])
    scores = {}
    for name, features in {"TF-IDF": tfidf.transform, "Frozen embeddings": embed}.items():
        model = LogisticRegression(C=10, class_weight="balanced", max_iter=1000).fit(features(texts[0]), labels[0])
        scores[name] = f1_score(labels[1], model.predict(features(texts[1])), average="macro")
    return scores


@torch.no_grad()
def embed(texts: list[str]) -> torch.Tensor:
    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    embeddings = torch.empty(len(texts), model.config.hidden_size)
    for rows in torch.tensor(list(map(len, texts))).argsort().split(32):
        batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        embeddings[rows] = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(embeddings)
