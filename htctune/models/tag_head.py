"""The head for token classification, and the code with which a model card shows how to use it."""

from typing import Any

from htctune.data.labels.tags import OUTSIDE, entities_in, mark_entities
from htctune.data.words import WORD
from htctune.models.heads import Head, is_built_for, named_outputs
from htctune.settings import Settings

# `pipeline` cuts a text into other words than the model was trained and scored on, and would give other tags.
TAGS = """\
import regex
from transformers import AutoModelForTokenClassification, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForTokenClassification.from_pretrained(folder)


def tags_of(words):
    tokens = tokenizer(" ".join(words), verbose=False)
    if len(tokens["input_ids"]) > tokenizer.model_max_length and len(words) > 1:
        return tags_of(words[: len(words) // 2]) + tags_of(words[len(words) // 2 :])
    best = model(**tokenizer(" ".join(words), truncation=True, return_tensors="pt")).logits[0].argmax(-1).tolist()
    firsts = [{first_token} for n in range(len(words))]  # each word's first token
    return ["O" if first is None else model.config.id2label[best[first]] for first in firsts]


text = "Your text"
words = list(regex.finditer({pattern}, text))
tags = tags_of([word[0] for word in words])
"""
ENTITIES = """\
entities, last = [], "O"
for word, tag in zip(words, tags):
    if tag == "I-" + last[2:]:
        entities[-1][2] = word.end()
    elif tag != "O":
        entities.append([tag[2:], word.start(), word.end()])
    last = tag
print([(kind, text[start:end], start, end) for kind, start, end in entities])"""


class TagHead(Head):
    def __init__(self, settings: Settings | None = None) -> None:
        super().__init__("AutoModelForTokenClassification")
        self.settings = settings or Settings("")

    def options(self, classes: list[str]) -> dict[str, Any]:
        bio = [OUTSIDE, *(f"{letter}-{kind}" for kind in classes for letter in "BI")]
        return named_outputs(classes if self.settings.tagging == "words" else bio) | {"problem_type": None}

    def classes_among(self, outputs: list[str]) -> list[str]:
        if self.settings.tagging == "words":
            return outputs
        return list(dict.fromkeys(entities_in(outputs, "The model's config.json")[1]))

    def is_in(self, config: dict[str, Any]) -> bool:
        return is_built_for(config, "ForTokenClassification")

    def settings_implied_by(self, config: dict[str, Any]) -> dict[str, Any]:
        return {} if mark_entities(list(config.get("id2label", {}).values()), 0) else {"tagging": "words"}

    def usage(self, tokenizer: Any) -> str:
        if tokenizer.is_fast:
            first_token = 'tokens.char_to_token(len(" ".join([*words[:n], ""])))'
        else:
            opening = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"].index(0)
            first_token = f'{opening} + len(tokenizer.tokenize(" ".join(words[:n])))'
        ending = "print([(word[0], tag) for word, tag in zip(words, tags)])"
        start = TAGS.format(first_token=first_token, pattern=repr(self.settings.word_pattern or WORD))
        return start + (ending if self.settings.tagging == "words" else ENTITIES)
