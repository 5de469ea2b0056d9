"""Labels each row by asking a language model, and gives the probability of each choice.

htctune map examples/label_by_prompt.py 'corpus/*.csv' --jobs 10 --prompt_file codebook.txt --choices sports,politics

In the prompt, {text} stands for the row's column `text`. All before the first column is read only once, so put the
instructions first.
"""

import argparse
import copy
import itertools
import os
import re
from functools import lru_cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache

import htctune

COLUMN = re.compile(r"\{(\w[\w .-]*)\}")


class Labeller:
    def __init__(self, name: str, template: str, choices: list[str]) -> None:
        self.template, self.choices = template, choices
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = "auto" if self.device == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float32
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(self.device).eval()
        # Two prompts whose columns differ have just the shared start in common.
        self.shared = os.path.commonprefix([self.tokens(COLUMN.sub(cell, template)) for cell in ("a", "1")])
        before = len(self.tokens("Label:"))
        answers = [self.tokens("Label:", choice)[before:] for choice in choices]
        # A choice such as "sports" has to end, or it would get the probability of "sports news" too.
        self.answers = [
            ids + [self.tokenizer.eos_token_id] * (sum(other[: len(ids)] == ids for other in answers) > 1)
            for ids in answers
        ]
        self.read_start = lru_cache(4)(self.read_start)

    def tokens(self, prompt: str, choice: str = "") -> list[int]:
        if not self.tokenizer.chat_template:
            return self.tokenizer.encode(f"{prompt} {choice}".rstrip())
        chat = [{"role": "user", "content": prompt}]
        text = self.tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return self.tokenizer.encode(text + choice, add_special_tokens=False)

    def prompt_of(self, row: dict) -> list[int]:
        ids = self.tokens(COLUMN.sub(lambda found: "" if row[found[1]] is None else str(row[found[1]]), self.template))
        if len(ids) + max(map(len, self.answers)) > self.model.config.get_text_config().max_position_embeddings:
            raise htctune.UserError(f"The prompt has {len(ids):,} tokens, which is more than the model reads.")
        return ids

    def read(self, ids: list[list[int]], cache: Cache | None, last: int) -> tuple[torch.Tensor, Cache]:
        """Returns the log-probabilities after each of the `last` tokens, and the cache of all that is read."""
        output = self.model(
            torch.tensor(ids, device=self.device), past_key_values=cache, use_cache=True, logits_to_keep=last
        )
        return output.logits.float().log_softmax(-1), output.past_key_values

    def read_start(self, ids: tuple[int, ...]) -> Cache | None:
        return self.read([list(ids)], None, 1)[1] if ids else None

    def probabilities(self, prompts: list[list[int]]) -> torch.Tensor:
        """The prompts have one length. So they need no padding, and each gets what it would get alone."""
        start = os.path.commonprefix([self.shared, *(ids[:-1] for ids in prompts)])
        if (cache := copy.deepcopy(self.read_start(tuple(start)))) is not None:
            cache.batch_repeat_interleave(len(prompts))
        first, cache = self.read([ids[len(start) :] for ids in prompts], cache, 1)
        scores = first[:, 0, [ids[0] for ids in self.answers]]
        for index, ids in enumerate(self.answers):
            if ids[1:]:
                later, _ = self.read([ids[:-1]] * len(prompts), copy.deepcopy(cache), len(ids) - 1)
                scores[:, index] += later[:, range(len(ids) - 1), ids[1:]].sum(-1)
        return scores.softmax(-1).cpu()

    @torch.inference_mode()
    def answer(self, rows: list[dict]) -> list[dict]:
        groups = itertools.groupby(map(self.prompt_of, rows), key=len)
        answers = [
            {"prediction": self.choices[scores.argmax()], "score": scores.max()}
            | {f"score_{choice}": score for choice, score in zip(self.choices, scores, strict=True)}
            for _, prompts in groups
            for scores in self.probabilities(list(prompts))
        ]
        is_empty = [all(row[name] in (None, "") for name in COLUMN.findall(self.template)) for row in rows]
        return [dict.fromkeys(each) if empty else each for each, empty in zip(answers, is_empty, strict=True)]


def main() -> None:
    job = htctune.start(htctune.MapSettings)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model_name_or_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt_file", type=Path, required=True)
    parser.add_argument("--choices", nargs="+", required=True, help="The labels, with commas between them.")
    flags = parser.parse_args()

    template = flags.prompt_file.read_text("utf-8-sig").strip()
    choices = [choice.strip() for word in flags.choices for choice in word.split(",") if choice.strip()]
    if not COLUMN.search(template):
        raise htctune.UserError(f"{flags.prompt_file} names no column. Write {{text}} where each row's text belongs.")
    if not 1 < len(set(choices)) == len(choices):
        raise htctune.UserError("--choices needs two or more different labels.")
    labeller = Labeller(flags.model_name_or_path, template, choices)
    job.map(labeller.answer, batch_size=32, sort_by=lambda row: len(labeller.prompt_of(row)))


if __name__ == "__main__":
    main()
