"""Gives each text an embedding: a vector that is close to those of texts with a similar meaning.

htctune map examples/embed.py 'corpus/*.csv' --jobs 10 --output_format parquet
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer
from transformers.utils import cached_file

import htctune


def config_of(model: str, name: str) -> dict:
    """Reads one of the files in which a model for sentence-transformers says how it is to be used."""
    path = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_bytes()) if path else {}


def main() -> None:
    job = htctune.start(htctune.MapSettings)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name_or_path", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--text_column", default="text")
    parser.add_argument("--prefix", default="", help="Some models want one before each text, such as 'query: '.")
    flags = parser.parse_args()
    name = flags.model_name_or_path

    steps = [module["type"].rpartition(".")[2] for module in config_of(name, "modules.json")]
    chosen = config_of(name, "1_Pooling/config.json")
    modes = [key for key, value in chosen.items() if key.startswith("pooling_mode_") and value]
    pooling = str(chosen.get("pooling_mode") or " and ".join(modes) or "mean").removeprefix("pooling_mode_")
    takes_first_token = pooling in ("cls", "cls_token")
    knows_pooling = takes_first_token or pooling in ("mean", "mean_tokens")
    if not knows_pooling or set(steps) - {"Transformer", "Pooling", "Normalize"}:
        raise htctune.UserError(f"{name} has steps that this script lacks. Call sentence-transformers in `answer`.")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModel.from_pretrained(name, dtype=torch.float32).to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512))
    limit = config_of(name, "sentence_bert_config.json").get("max_seq_length") or limit

    def text_of(row: dict) -> str:
        return "" if row[flags.text_column] is None else str(row[flags.text_column]).strip()

    @torch.inference_mode()
    def answer(rows: list[dict]) -> list[dict]:
        texts = [flags.prefix + text_of(row) for row in rows]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt").to(device)
        states, mask = model(**batch).last_hidden_state, batch["attention_mask"][:, :, None]
        vectors = states[:, 0] if takes_first_token else (states * mask).sum(1) / mask.sum(1)
        if "Normalize" in steps:
            vectors = torch.nn.functional.normalize(vectors)
        return [
            {"embedding": vector if text_of(row) else None, "truncated": bool(tokens.overflowing)}
            for row, vector, tokens in zip(rows, vectors.cpu(), batch.encodings, strict=True)
        ]

    # Texts of a similar length share a batch, so that little work goes into padding.
    job.map(answer, batch_size=256 if device == "cuda" else 32, sort_by=lambda row: len(text_of(row)))


if __name__ == "__main__":
    main()
