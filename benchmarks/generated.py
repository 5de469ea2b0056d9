"""Models of the real shapes with random weights, and rows of the real lengths. They need no download and no data."""

from pathlib import Path

import numpy as np
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

# What each model's config.json changes from the defaults of its class.
CONFIGS = {
    "minilm": transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6),
    "bert": transformers.BertConfig(vocab_size=28996),
    "smollm": transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100_000},
        tie_word_embeddings=True,
        pad_token_id=2,
        dtype="bfloat16",
    ),
}

# Tokens in a row of the IMDB and gsm8k training files, by each model's own tokenizer, without special tokens.
QUANTILES = [0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1]
LENGTHS = {
    "minilm": [22, 59, 106, 156, 198, 273, 350, 421, 490],
    "bert": [21, 61, 110, 160, 203, 281, 361, 435, 515],
    "smollm": [65, 87, 109, 133, 172, 223, 280, 360, 538],
}
QUESTION_FRACTION = 1 / 3
SYSTEM_PROMPT_TOKENS = 26  # SmolLM2's chat template adds this many more than the one below

PAD, START, END = SPECIAL = ["<pad>", "<start>", "<end>"]
ROLES = ["user", "assistant"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<start> {{ message.role }} {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)


def write_model(work: str, folder: Path) -> None:
    kind = transformers.AutoModelForCausalLM if work == "smollm" else transformers.AutoModel
    transformers.set_seed(0)
    kind.from_config(CONFIGS[work]).save_pretrained(folder)
    _tokenizer(work).save_pretrained(folder)


def rows(work: str, split: str, count: int) -> list[dict[str, str]]:
    generator = np.random.default_rng(list(split.encode()))
    words = np.array(_words(work))

    def text(tokens: float) -> str:
        return " ".join(generator.choice(words, round(tokens)))

    def review(tokens: float, number: int) -> dict[str, str]:
        return {"text": text(tokens), "label": "Positive" if number % 2 else "Negative"}

    def exchange(tokens: float) -> dict[str, str]:
        question = tokens * QUESTION_FRACTION
        return {"question": text(SYSTEM_PROMPT_TOKENS + question), "answer": text(tokens - question)}

    lengths = np.interp(generator.random(count), QUANTILES, LENGTHS[work])
    if work == "smollm":
        return [exchange(tokens) for tokens in lengths]
    return [review(tokens, number) for number, tokens in enumerate(lengths)]


def _words(work: str) -> list[str]:
    return [f"w{number}" for number in range(len(SPECIAL + ROLES), CONFIGS[work].vocab_size)]


def _tokenizer(work: str) -> transformers.PreTrainedTokenizerFast:
    """Each word is one token, so a row has exactly the length that was drawn."""
    vocabulary = {word: number for number, word in enumerate(SPECIAL + ROLES + _words(work))}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token=PAD))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if work != "smollm":
        marks = [(mark, vocabulary[mark]) for mark in (START, END)]
        core.post_processor = processors.TemplateProcessing(f"{START} $A {END}", special_tokens=marks)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=PAD,
        bos_token=START,
        eos_token=END,
        chat_template=CHAT_TEMPLATE if work == "smollm" else None,
    )
