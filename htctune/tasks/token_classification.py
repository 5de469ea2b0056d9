"""--task token_classification. Each word gets a tag.

Every piece of a word is trained, so that `pipeline` finds whole words. A word is scored by its first piece.
"""

import bisect
import itertools
import re
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from htctune.data.columns import Layout
from htctune.data.examples import Example
from htctune.data.formats.list_cells import list_in
from htctune.data.labels.label_sets import EntityKinds
from htctune.data.labels.tags import OUTSIDE, as_bio, entities_in
from htctune.data.rows import NO_LABEL, Encoded, Row, cell_text, has_content
from htctune.errors import UserError
from htctune.models.heads import TagHead
from htctune.tasks.metrics.entities import Entities
from htctune.tasks.task import Task, column
from htctune.trainer.task_loss import Prediction

if TYPE_CHECKING:
    from torch import Tensor

    from htctune.data.tokenization import Tokenization

WORD = re.compile(r"[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff]+|\S")  # with its accents and vowel signs


class TokenClassification(Task):
    """The entities in a sentence, such as names."""

    name = "token_classification"
    default_model = "google-bert/bert-base-cased"
    sample = "data/names.conll"
    own_settings = ("label_smoothing_factor", "class_weights")
    column_advice = "Name your lists of words and of tags with --text_column and --label_column."
    label_collector = EntityKinds
    head = TagHead()
    metrics = Entities
    packs_rows = runs_flat = True

    def columns(self) -> list[Layout]:
        settings = self.settings
        words = "tokens" if settings.text_column == "text" else settings.text_column
        names = ["tags", "ner_tags", "labels", "label"] if settings.label_column == "label" else [settings.label_column]
        # A default cannot be told from --text_column text, so that column is tried last.
        return [
            {"words": each, "label": name} for each in dict.fromkeys([words, settings.text_column]) for name in names
        ]

    def parse(self, row: Row) -> Example | None:
        words, tags = _list_of(row, "words"), _list_of(row, "label")
        if not words or not tags:
            return None
        if len(words) != len(tags):
            raise UserError(
                f"{row.place}: there are {len(words)} word(s) and {len(tags)} tag(s). Give each word one tag. "
                "For labels on the whole text, give --task multi_label."
            )
        entities, kinds = entities_in(tags, row.place, row.remarks)
        return Example(row.place, " ".join(words), words=words, entities=entities, labels=kinds)

    def encode(self, examples: list[Example], tokenization: "Tokenization") -> list[Encoded]:
        # As one text, since that is how the delivered model will get a sentence.
        texts = [example.text for example in examples]
        encodings = tokenization.tokenize(texts, return_offsets_mapping=True, return_special_tokens_mask=True)
        rows = [_aligned(example, tokens) for example, tokens in zip(examples, encodings, strict=True)]
        for example, row in zip(examples, rows, strict=True):
            if sum(row["begins_word"]) < len(example.words):
                example.remarks.append("a word has no token of its own, so it is neither trained nor scored.")
            if len(row["input_ids"]) > tokenization.max_length:
                example.remarks.append(
                    "the sentence is over --max_length, and is cut into several rows. No word is lost."
                )
        return rows

    def row_types(self) -> dict[str, str]:
        """Gives the types. The tokenizer's own tokens, such as [CLS], have an empty tag."""
        texts = "list of string"
        return {"input_ids": "list of int32", "tags": texts, "begins_word": "list of bool", "classes": texts}

    def split(self, row: Encoded, max_length: int) -> list[Encoded]:
        """Cuts between entities, or else between words, if it can. Each part gets the first and last special tokens."""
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

    def check_rows(self, rows: Any, config: Any) -> list[str]:
        if any(OUTSIDE in itertools.compress(row["tags"], row["begins_word"]) for row in rows):
            return []
        return [
            "No word has the tag O, so all count as entities. If another tag marks the words outside any, make it O."
        ]

    def show(self, row: Encoded, tokenizer: Any) -> str:
        pieces = zip(tokenizer.convert_ids_to_tokens(row["input_ids"]), row["tags"], strict=True)
        text = " ".join(piece if tag in ("", OUTSIDE) else f"{piece}/{tag}" for piece, tag in pieces)
        return f"{text!r}\ntags: after the slash, and else O"

    def count_targets(self, rows: list[Encoded]) -> int:
        return sum(bool(tag) for row in rows for tag in row["tags"])

    def has_targets(self, row: Encoded) -> bool:
        return row.get("begins_word") is not None and row.get("tags") is not None

    def parse_input(self, row: Row) -> Example | None:
        if "label" in row.cells and has_content(row.cells["label"]):
            return super().parse_input(row)
        cell = row.cells["words"]
        is_list = isinstance(cell, list) or re.fullmatch(r"""\s*\[\s*["'].*["']\s*\]\s*""", str(cell), re.DOTALL)
        words = _list_of(row, "words") if is_list else WORD.findall(row.text("words"))
        return Example(row.place, " ".join(words), words=words) if any(words) else None

    def true_label(self, example: Example) -> list[str]:
        return as_bio(len(example.words), example.entities, example.labels)

    def encode_inputs(self, examples: list[Example], tokenization: "Tokenization") -> list[list[Encoded]]:
        untagged = [replace(example, entities=[], labels=[]) for example in examples]  # or the labels would steer a cut
        rows = self.encode(untagged, tokenization)
        return [self.split(row, tokenization.max_length) if any(row["tags"]) else [] for row in rows]

    def join(self, example: Example, rows: list[Encoded], predictions: list[Prediction]) -> Prediction:
        """Joins the parts' tags. A word without a token of its own is outside any entity."""
        numbers = [number for row in rows for number in itertools.compress(row["word"], row["begins_word"])]
        tags = dict(zip(numbers, (tag for part in predictions for tag in part["prediction"]), strict=True))
        words = example.words
        spans, kinds = entities_in([tags.get(number, OUTSIDE) for number in range(len(words))], example.place, [])
        found = [f"{kind}: {' '.join(words[at.start : at.stop])}" for at, kind in zip(spans, kinds, strict=True)]
        return {"prediction": as_bio(len(words), spans, kinds), "words": words, "entities": found}

    def fit(self, rows: Any) -> None:
        from htctune.models.pretrained import start_new_head_at

        counts = Counter(tag for tags in column(rows, "tags") for tag in tags if tag)
        if self.settings.class_weights == "balanced":
            self.balance(counts)
        else:
            fractions = [(counts[tag] or 1) / counts.total() for tag in self.model.config.id2label.values()]
            start_new_head_at(self.tensor(fractions).log(), self.model)

    def weight_of(self, rows: list[Encoded]) -> float:
        if self.class_weights is None:
            return self.count_targets(rows)
        return sum(self.weight_of_class[tag] for row in rows for tag in row["tags"] if tag)

    def target(self, row: Encoded) -> list[int]:
        numbers = self.model.config.label2id
        return [numbers[tag] if tag else NO_LABEL for tag in row["tags"]]

    def summed_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        return super().summed_loss(logits.flatten(0, 1), targets.flatten())

    def label_in(self, row: Encoded) -> list[str]:
        return list(itertools.compress(row["tags"], row["begins_word"]))

    def decode(self, logits: "Tensor", rows: list[Encoded]) -> list[Prediction]:
        names = self.model.config.id2label
        return [
            {"prediction": [names[number] for number in itertools.compress(numbers, row["begins_word"])]}
            for row, numbers in zip(rows, logits.argmax(-1).tolist(), strict=True)
        ]

    def prediction_types(self) -> dict[str, str]:
        return dict.fromkeys(["prediction", "words", "entities"], "list of string")


def _list_of(row: Row, role: str) -> list[str]:
    cell, place = row.cells[role], row.place_of(row.columns[role])
    items = list_in(cell, place) if has_content(cell) else []
    if items is None:
        raise UserError(
            f'{place}: expected a list for the whole sentence, such as ["Ada", "wrote"]. For a word on each line, save '
            "a .conll file. For one label on the whole text, give --task classification."
        )
    if any(isinstance(item, list | dict) for item in items):
        raise UserError(f"{place}: expected a word or a tag for each word, but found spans. Export the data as CoNLL.")
    return [cell_text(item, place).strip() for item in items]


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
