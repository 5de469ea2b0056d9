"""Labels a corpus with `pipeline`, and nothing of the kit.

python benchmarks/pipeline_rival.py MODEL INPUT.jsonl OUTPUT.jsonl BATCH_SIZE [MAX_NEW_TOKENS DTYPE]
"""

import json
import sys
from pathlib import Path

import transformers


def classify(model: str, texts: list[str], batch_size: int) -> list[dict]:
    answers = transformers.pipeline("text-classification", model=model)(texts, batch_size=batch_size, truncation=True)
    return [{"prediction": answer["label"], "score": answer["score"]} for answer in answers]


def write(model: str, texts: list[str], batch_size: int, max_new_tokens: str, dtype: str) -> list[dict]:
    pipeline = transformers.pipeline("text-generation", model=model, dtype=dtype)
    pipeline.tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": text}] for text in texts]
    options = {"max_new_tokens": int(max_new_tokens), "do_sample": False, "clean_up_tokenization_spaces": False}
    answers = pipeline(chats, batch_size=batch_size, **options)
    return [{"prediction": answer[0]["generated_text"][-1]["content"]} for answer in answers]


if __name__ == "__main__":
    model, source, target, batch_size, *writing = sys.argv[1:]
    texts = [json.loads(line)["text"] for line in Path(source).read_text().splitlines()]
    answers = (write if writing else classify)(model, texts, int(batch_size), *writing)
    Path(target).write_text("".join(json.dumps(answer) + "\n" for answer in answers))
