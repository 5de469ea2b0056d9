"""Models with random weights, and rows of random words, so that the self-test needs no download."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["[PAD]", "[END]", *(f"w{number}" for number in range(2000))]
LABELS = ["even", "odd"]


@dataclass
class Size:
    width: int
    layers: int
    longest_row: int


TINY = Size(width=64, layers=2, longest_row=128)
FOR_A_GPU = Size(width=768, layers=6, longest_row=512)  # enough work to time, and it fits a GPU of 8 GB


def write_model(folder: Path, task: str, size: Size, dropout: float = 0.0) -> Path:
    """Saves a random BERT to classify, or a Llama whose attention heads share their keys."""
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="[PAD]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", eos_token="[END]")
    tokenizer.save_pretrained(folder)

    shape: dict[str, Any] = {
        "vocab_size": len(WORDS),
        "hidden_size": size.width,
        "intermediate_size": 4 * size.width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": max(size.width // 64, 2),
    }
    transformers.set_seed(0)
    model: Any
    if task == "causal":
        llama = transformers.LlamaConfig(**shape, num_key_value_heads=1, attention_dropout=dropout)
        model = transformers.LlamaForCausalLM(llama)
    else:
        bert = transformers.BertConfig(**shape, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
        model = transformers.BertModel(bert)
    model.save_pretrained(folder)
    return folder


def write_table(path: Path, rows: int = 200) -> Path:
    generator = random.Random(0)
    texts = [generator.choices(WORDS[2:], k=generator.randint(3, 30)) for _ in range(rows)]
    path.write_text("text,label\n" + "".join(f"{' '.join(text)},{LABELS[len(text) % 2]}\n" for text in texts))
    return path


def token_rows(count: int, longest: int) -> list[dict[str, Any]]:
    """Makes rows of random tokens that serve both tasks. As in real data, a few are long and most are short."""
    generator, rows = random.Random(0), []
    for number in range(count):
        length = max(round(longest / (1 + number / 2)), 4)
        row = {
            "input_ids": generator.choices(range(2, len(WORDS)), k=length),
            "token_type_ids": None,
            "label": LABELS[number % 4 == 0],
            "trained": [position >= length // 2 for position in range(length)],
        }
        rows.append(row)
    return rows
