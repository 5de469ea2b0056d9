"""Marks the entities in a sentence, such as names, by a tag for each word."""

import bisect
import itertools
import re
from collections import Counter
from dataclasses import replace
from typing import Any, ClassVar

from htctune.data.columns import Layout
from htctune.data.examples import Example, cell_text, column_place, text_of, within_limit
from htctune.data.label_sets import EntityKinds
from htctune.data.lists import list_in
from htctune.data.rows import Encoded, Row, has_content
from htctune.data.tags import OUTSIDE, as_bio, entities_in
from htctune.errors import UserError
from htctune.scores.entities import Entities
from htctune.scores.scoring import Answer
from htctune.settings import Settings
from htctune.tasks.task import NO_LABEL, Task, Tensor, column, is_built_for, named_outputs

WORD = re.compile(r"[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff]+|\S")  # with its accents and vowel signs


class TokenClassification(Task):
    """Every piece of a word is trained, so that `pipeline` finds whole words. A word is scored by its first piece."""

    summary = "The entities in a sentence, such as names."
    default_model = "google-bert/bert-base-cased"
    sample = "data/names.conll"
    own_settings = ("label_smoothing_factor", "class_weights")
    column_advice = "Name your lists of words and of tags with --text_column and --label_column."
    has_classes = True
    label_collector = EntityKinds
    encoded_types: ClassVar = {
        "input_ids": "list of int32",
        "tags": "list of string",  # empty for the tokenizer's own tokens
        "begins_word": "list of bool",
        "classes": "list of string",
    }

    model_class = "AutoModelForTokenClassification"
    lora_type = "TOKEN_CLS"
    always_merges = True
    packs_rows = runs_flat = True
    higher_is_better: ClassVar = {"loss": False, "f1": True, "precision": True, "recall": True}
    main_metric = "f1"
    metric_modules = ("seqscore",)
    scoring = Entities
    answer_types: ClassVar = dict.fromkeys(["prediction", "words", "entities"], "list of string")

    @staticmethod
    def layouts(settings: Settings) -> list[Layout]:
        words = "tokens" if settings.text_column == "text" else settings.text_column
        names = ["tags", "ner_tags", "labels", "label"] if settings.label_column == "label" else [settings.label_column]
        # A default cannot be told from --text_column text, so that column is tried last.
        return [
            {"words": each, "label": name} for each in dict.fromkeys([words, settings.text_column]) for name in names
        ]

    @staticmethod
    def example(row: Row, encoding: str) -> Example | None:
        words, tags = _list_of(row, "words", encoding), _list_of(row, "label", encoding)
        if not words or not tags:
            return None
        if len(words) != len(tags):
            raise UserError(
                f"{row.place}: there are {len(words)} word(s) and {len(tags)} tag(s). Give each word one tag. "
                "For labels on the whole text, give --task multi_label."
            )
        entities, kinds = entities_in(tags, row.place, row.remarks)
        return within_limit(Example(row.place, " ".join(words), words=words, entities=entities, labels=kinds))

    @staticmethod
    def set_up_tokenizer(tokenizer: Any, model_name: str) -> None:
        if not tokenizer.is_fast:
            raise UserError(f"The tokenizer of {model_name} cannot say which word a token is of. Choose another model.")
        tokenizer.padding_side = "right"

    @staticmethod
    def encode(examples: list[Example], encoder: Any) -> list[tuple[Encoded, bool]]:
        # As one text, since that is how the delivered model will get a sentence.
        texts = [example.text for example in examples]
        encodings = encoder.tokenize(texts, return_offsets_mapping=True, return_special_tokens_mask=True)
        rows = [_aligned(example, tokens) for example, tokens in zip(examples, encodings, strict=True)]
        for example, row in zip(examples, rows, strict=True):
            if sum(row["begins_word"]) < len(example.words):
                example.remarks.append("a word has no token of its own, so it is neither trained nor scored.")
            if len(row["input_ids"]) > encoder.max_length:
                example.remarks.append(
                    "the sentence is over --max_length, and is cut into several rows. No word is lost."
                )
        return [(row, False) for row in rows]

    @staticmethod
    def parts(row: Encoded, max_length: int) -> list[Encoded]:
        """Each has the tokenizer's own first and last tokens. A cut spares entities, or else words, if it can."""
        tags = row["tags"]
        tagged = [index for index, tag in enumerate(tags) if tag]
        start, end = tagged[0], tagged[-1] + 1
        head, tail = range(start), range(end, len(tags))
        parts = []
        while start < end:
            cut = min(end, start + max(1, max_length - len(head) - len(tail)))
            if cut < end:
                places = range(start + 1, cut + 1)
                cut = max(places, key=lambda at: (not tags[at].startswith("I-"), row["begins_word"][at], at))
            kept = [*head, *range(start, cut), *tail]
            part = {name: [row[name][index] for index in kept] for name in row}
            parts.append(part | {"classes": sorted({tag[2:] for tag in part["tags"]} - {""})})
            start = cut
        return parts

    @staticmethod
    def check_rows(rows: Any, config: Any) -> list[str]:
        if any(OUTSIDE in itertools.compress(row["tags"], row["begins_word"]) for row in rows):
            return []
        return [
            "No word has the tag O, so all count as entities. If another tag marks the words outside any, make it O."
        ]

    @staticmethod
    def show(row: Encoded, tokenizer: Any) -> str:
        pieces = zip(tokenizer.convert_ids_to_tokens(row["input_ids"]), row["tags"], strict=True)
        text = " ".join(piece if tag in ("", OUTSIDE) else f"{piece}/{tag}" for piece, tag in pieces)
        return f"{text!r}\ntags: after the slash, and else O"

    @staticmethod
    def targets(rows: list[Encoded]) -> int:
        return sum(bool(tag) for row in rows for tag in row["tags"])

    @staticmethod
    def has_targets(row: Encoded) -> bool:
        return row.get("begins_word") is not None and row.get("tags") is not None

    @classmethod
    def question(cls, row: Row, encoding: str) -> Example | None:
        if "label" in row.cells and has_content(row.cells["label"]):
            return super().question(row, encoding)
        cell = row.cells["words"]
        is_list = isinstance(cell, list) or re.fullmatch(r"""\s*\[\s*["'].*["']\s*\]\s*""", str(cell), re.DOTALL)
        words = _list_of(row, "words", encoding) if is_list else WORD.findall(text_of(row, "words", encoding))
        return within_limit(Example(row.place, " ".join(words), words=words)) if any(words) else None

    @staticmethod
    def truth(example: Example) -> list[str]:
        return as_bio(len(example.words), example.entities, example.labels)

    @classmethod
    def encode_questions(cls, examples: list[Example], encoder: Any) -> list[tuple[list[Encoded], bool]]:
        untagged = [replace(example, entities=[], labels=[]) for example in examples]  # or the truth would steer a cut
        rows = [row for row, _ in cls.encode(untagged, encoder)]
        return [(cls.parts(row, encoder.max_length) if any(row["tags"]) else [], False) for row in rows]

    @staticmethod
    def joined(example: Example, rows: list[Encoded], answers: list[Answer]) -> Answer:
        """A word without a token of its own is outside any entity."""
        numbers = [number for row in rows for number in itertools.compress(row["word"], row["begins_word"])]
        guesses = dict(zip(numbers, (tag for answer in answers for tag in answer["prediction"]), strict=True))
        words = example.words
        spans, kinds = entities_in([guesses.get(number, OUTSIDE) for number in range(len(words))], example.place, [])
        found = [f"{kind}: {' '.join(words[at.start : at.stop])}" for at, kind in zip(spans, kinds, strict=True)]
        return {"prediction": as_bio(len(words), spans, kinds), "words": words, "entities": found}

    @staticmethod
    def was_learnt_by(config: dict[str, Any]) -> bool:
        return is_built_for(config, "ForTokenClassification")

    @staticmethod
    def classes_among(outputs: list[str]) -> list[str]:
        return list(dict.fromkeys(entities_in(outputs, "The model's config.json", [])[1]))

    @staticmethod
    def model_options(labels: list[str]) -> dict[str, Any]:
        tags = [OUTSIDE, *(f"{letter}-{kind}" for kind in labels for letter in "BI")]
        return named_outputs(tags) | {"problem_type": None}

    @classmethod
    def usage(cls, tokenizer: Any) -> str:
        return (
            "from transformers import pipeline\n\n"
            "# With `stride`, a long text is read in overlapping parts. Without it, the end is cut off.\n"
            'find = pipeline("token-classification", model=folder, aggregation_strategy="first", '
            f"stride={tokenizer.model_max_length // 8})\n"
            'print(find("Your text"))'
        )

    def fit(self, rows: Any, balances_classes: bool) -> None:
        from htctune.worker.pretrained import start_new_head_at

        counts = Counter(tag for tags in column(rows, "tags") for tag in tags if tag)
        if balances_classes:
            self.balance(counts)
        else:
            shares = [(counts[tag] or 1) / counts.total() for tag in self.model.config.id2label.values()]
            start_new_head_at(self.zeros(1).new_tensor(shares).log(), self.model)

    def weight_of(self, rows: list[Encoded]) -> float:
        if self.class_weights is None:
            return self.targets(rows)
        return sum(self.weights[tag] for row in rows for tag in row["tags"] if tag)

    def labels(self, row: Encoded) -> Any:
        numbers = self.model.config.label2id
        return [numbers[tag] if tag else NO_LABEL for tag in row["tags"]]

    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().summed_loss(logits.flatten(0, 1), labels.flatten())

    def outcomes_of(self, micro_batch: list[Encoded], logits: Tensor) -> list[Any]:
        truths = [list(itertools.compress(row["tags"], row["begins_word"])) for row in micro_batch]
        return list(zip(truths, self._word_tags(micro_batch, logits), strict=True))

    def metrics(self, loss: float) -> dict[str, float]:
        """An entity counts if its kind and both its ends are right. As in CoNLL's own script, an I- can begin one."""
        from seqscore.scoring import score_label_sequences

        truths = [truth for truth, _ in self.outcomes if truth]
        guesses = [guess for _, guess in self.outcomes if guess]
        score, _ = score_label_sequences(guesses, truths, "BIO", repair="conlleval")
        return {"loss": loss, "f1": score.f1, "precision": score.precision, "recall": score.recall}

    def predict(self, rows: list[Encoded], tokenizer: Any) -> list[dict[str, Any]]:
        return [{"prediction": tags} for tags in self._word_tags(rows, self.logits(rows))]

    def _word_tags(self, rows: list[Encoded], logits: Tensor) -> list[list[str]]:
        names = self.model.config.id2label
        return [
            [names[guess] for guess in itertools.compress(guesses, row["begins_word"])]
            for row, guesses in zip(rows, logits.argmax(-1).tolist(), strict=True)
        ]


def _list_of(row: Row, role: str, encoding: str) -> list[str]:
    cell, place = row.cells[role], column_place(row, row.columns[role])
    items = list_in(cell, place) if has_content(cell) else []
    if items is None:
        raise UserError(
            f'{place}: expected a list for the whole sentence, such as ["Ada", "wrote"]. For a word on each line, save '
            "a .conll file. For one label on the whole text, give --task classification."
        )
    if any(isinstance(item, list | dict) for item in items):
        raise UserError(f"{place}: expected a word or a tag for each word, but found spans. Export the data as CoNLL.")
    return [cell_text(item, place, encoding).strip() for item in items]


def _aligned(example: Example, tokens: dict[str, Any]) -> Encoded:
    """Gives each token its word's tag. The later pieces of an entity's first word go on with I-."""
    word_tags = as_bio(len(example.words), example.entities, example.labels)
    word_ends = [end - 1 for end in itertools.accumulate(len(word) + 1 for word in example.words)]
    tags, begins_word, words, last_word = [], [], [], None
    for (start, end), is_added in zip(tokens["offset_mapping"], tokens["special_tokens_mask"], strict=True):
        word = min(bisect.bisect_right(word_ends, start), len(word_ends) - 1)
        tag, begins = word_tags[word], False
        if is_added:
            tag = ""
        elif word == last_word:
            tag = f"I-{tag[2:]}" if tag != OUTSIDE else tag
        elif example.text[start:end].strip():
            begins, last_word = True, word
        elif tag.startswith("B-"):  # some tokenizers make a token of the space before a word
            tag = OUTSIDE
        tags.append(tag)
        begins_word.append(begins)
        words.append(word)
    return {"input_ids": tokens["input_ids"], "tags": tags, "begins_word": begins_word, "word": words}
