"""Refuses text that the model cannot read, since its tokenizer makes one token of all that its vocabulary lacks."""

import random
from statistics import fmean
from typing import Any

from htctune.data.examples import Example
from htctune.data.task_format import TaskFormat
from htctune.data.tokenization import Tokenization
from htctune.errors import UserError

SAMPLE_ROWS, SAMPLE_CHARACTERS = 1000, 1000
MAX_SHARE = 0.1  # emoji and foreign names in English text come to a few percent


class TextSample:
    """A random sample of rows that pass by."""

    def __init__(self) -> None:
        self.rows: list[tuple[str, str, str]] = []  # a place, a text, and the text to generate
        self.seen, self.generator = 0, random.Random(0)

    def see(self, example: Example) -> None:
        self.seen += 1
        if (index := len(self.rows) if self.seen <= SAMPLE_ROWS else self.generator.randrange(self.seen)) < SAMPLE_ROWS:
            text = " ".join([example.text, example.pair or "", example.turns().replace("\0", " ")]).strip()
            self.rows[index : index + 1] = [
                (example.place, text[:SAMPLE_CHARACTERS], example.completion[:SAMPLE_CHARACTERS])
            ]

    def require_readable(self, name: str, task: TaskFormat, tokenization: Tokenization) -> list[str]:
        """Refuses the rows if the model can read too little of them, and warns if it cannot read a few."""
        tokenizer = tokenization.tokenizer
        if len(self.rows) > 3 and not task.generates and all(text.isdigit() for _, text, _ in self.rows):
            raise UserError(
                f"{self.rows[0][0]}: every text in {name} is a number. Is --text_column the right column, and does "
                "each column's name stand above its cells?"
            )
        if task.settings.allow_unknown_tokens or tokenizer.unk_token in (None, tokenizer.eos_token) or not self.rows:
            return []
        texts = [_unknown_share(task.as_read(text), tokenizer) for _, text, _ in self.rows]
        # An answer with even one unknown token can never be generated.
        answers = [float(_unknown_share(answer, tokenizer) > 0) for *_, answer in self.rows]
        for column, shares, what in [(1, texts, "the text"), (2, answers, "the answers")]:
            if fmean(shares) > MAX_SHARE:
                row = self.rows[shares.index(max(shares))]
                tokens = " ".join(tokenizer.convert_ids_to_tokens(tokenizer.encode(row[column][:60])))
                raise UserError(
                    f"Unknown tokens ruin {fmean(shares):.0%} of {what} in {name}, since {tokenization.model_name} "
                    f"lacks its characters. For example, {row[0]}: {row[column][:60]!r} becomes {tokens!r}. Train a "
                    f"model that has them, such as {task.multilingual_model}. To insist, give --allow_unknown_tokens."
                )
        lost = [row[0] for row, share in zip(self.rows, texts, strict=True) if share > 1 / 2 and len(row[1]) > 10]
        some = f"about {len(lost) / len(texts):.1%} of the rows in {name}, such as {''.join(lost[:1])}"
        return [f"The model cannot read {some}. What it predicts for those is a guess."] if lost else []


def _unknown_share(text: str, tokenizer: Any) -> float:
    """Measures by characters, since one unknown token may stand for a whole sentence."""
    offsets = {"return_offsets_mapping": True} if tokenizer.is_fast else {}
    tokens = tokenizer(text, add_special_tokens=False, verbose=False, **offsets)
    spans = tokens.get("offset_mapping") or []
    sizes = [len(text[start:end].strip()) for start, end in spans] or [1] * len(tokens["input_ids"])
    lost = sum(size for size, token in zip(sizes, tokens["input_ids"], strict=True) if token == tokenizer.unk_token_id)
    return lost and lost / sum(sizes)
