"""--task token_classification. Each word gets a tag.

The model sees the words with a space between them, in training and in prediction alike. Every token of a word is
trained, so that `pipeline` finds whole words. A word is scored by its first token.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from htctune.data.columns import Layout
from htctune.data.examples import Example
from htctune.data.labels.label_sets import TagKinds
from htctune.data.labels.tagged_rows import inferred_settings, tagged_example, untagged_example
from htctune.data.labels.tags import OUTSIDE, as_bio, entities_in
from htctune.data.rows import NO_LABEL, Encoded, Row
from htctune.data.words import spaced
from htctune.errors import UserError
from htctune.models.tag_head import TagHead
from htctune.settings import Settings
from htctune.tasks.metrics.entities import Entities
from htctune.tasks.task import Task, column
from htctune.trainer.task_loss import Prediction

if TYPE_CHECKING:
    from torch import Tensor

    from htctune.data.tokenization import Tokenization


class TokenClassification(Task):
    """The entities in a sentence, such as names, or a class for each word."""

    name = "token_classification"
    default_model = "google-bert/bert-base-cased"
    sample = "data/names.conll"
    own_settings = ("missing_values", "label_smoothing_factor", "class_weights", "tagging", "word_pattern")
    column_advice = "Name your words and tags, or your text and spans, with --text_column and --label_column."
    label_collector = TagKinds
    head = TagHead()
    metrics = Entities
    packs_rows = runs_flat = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.head = TagHead(settings)  # type: ignore[misc]  # its outputs depend on --tagging

    @property
    def marks_entities(self) -> bool:
        return self.settings.tagging != "words"

    def columns(self) -> list[Layout]:
        text, label = self.settings.text_column, self.settings.label_column
        tags = ["tags", "ner_tags", "labels", "label"] if label == "label" else [label]
        spans = ["spans", "entities"] if label == "label" else []
        # Prodigy has tokens beside its spans, and only an answer where there is no span.
        of_words = [{"words": "tokens", "label": name} for name in tags if text == "text" and name != "spans"]
        return [*of_words, *({"words": text, "label": name} for name in [*tags, *spans, *["answer"] * bool(spans)])]

    def infer_settings(self, rows: Iterable[Row]) -> dict[str, Any]:
        return inferred_settings(rows)

    def parse(self, row: Row) -> Example | None:
        return tagged_example(row, self.settings)

    def as_read(self, text: str) -> str:
        return spaced(text)

    def encode(self, examples: list[Example], tokenization: "Tokenization") -> list[Encoded]:
        as_read = spaced if tokenization.rules.infers_words else str
        sentences = [list(map(as_read, example.words)) for example in examples]
        encodings = _tokenize_words(sentences, tokenization)
        rows = list(map(self._aligned, examples, sentences, encodings))
        for example, row in zip(examples, rows, strict=True):
            if sum(row["begins_word"]) < len(example.words):
                example.remarks.append("a word has no token of its own, so it is neither trained nor scored.")
        return rows

    def _aligned(self, example: Example, words: list[str], tokens: dict[str, Any]) -> Encoded:
        """Gives each token its word's tag. The later tokens of an entity's first word go on with I-."""
        text, word_tags = " ".join(words), self.true_label(example)
        word_ends = [end - 1 for end in itertools.accumulate(len(word) + 1 for word in words)]
        tags, begins_word, numbers, last_word = [], [], [], None
        for (start, end), is_added in zip(tokens["offset_mapping"], tokens["special_tokens_mask"], strict=True):
            word = min(bisect.bisect_right(word_ends, start), len(word_ends) - 1)
            tag, begins = word_tags[word], False
            is_opening = self.marks_entities and tag.startswith("B-")
            if is_added:
                tag = ""
            elif word == last_word:
                tag = f"I-{tag[2:]}" if is_opening else tag
            elif text[start:end].strip():
                begins, last_word = True, word
            elif is_opening:  # some tokenizers make a token of the space before a word
                tag = OUTSIDE
            tags.append(tag)
            begins_word.append(begins)
            numbers.append(word)
        return {"input_ids": tokens["input_ids"], "tags": tags, "begins_word": begins_word, "word": numbers}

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
            classes = {tag[2:] if self.marks_entities else tag for tag in part["tags"]}
            parts.append(part | {"classes": sorted(classes - {""})})
            start = cut
        return parts

    def show(self, row: Encoded, tokenizer: Any) -> str:
        pieces = zip(tokenizer.convert_ids_to_tokens(row["input_ids"]), row["tags"], strict=True)
        text = " ".join(piece if tag in ("", OUTSIDE) else f"{piece}/{tag}" for piece, tag in pieces)
        return (
            f"{text!r}\nA token's tag follows its slash." + " A token without one has the tag O." * self.marks_entities
        )

    def count_targets(self, rows: list[Encoded]) -> int:
        return sum(bool(tag) for row in rows for tag in row["tags"])

    def has_targets(self, row: Encoded) -> bool:
        return row.get("begins_word") is not None and row.get("tags") is not None

    def parse_input(self, row: Row) -> Example | None:
        if "label" in row.cells and (example := self.parse(row)):
            return replace(example, is_labelled=True)
        return untagged_example(row, self.settings)

    def true_label(self, example: Example) -> list[str]:
        if self.marks_entities or not example.labels:
            return as_bio(len(example.words), example.entities, example.labels)
        return example.labels

    def encode_inputs(self, examples: list[Example], tokenization: "Tokenization") -> list[list[Encoded]]:
        """Halves a long text until its parts fit. The model card's code can do the same in three lines."""

        def parts(example: Example, row: Encoded, first: int) -> list[Encoded]:
            if len(row["input_ids"]) <= tokenization.max_length or len(example.words) == 1:
                row |= {"word": [first + number for number in row["word"]]}
                return self.split(row, tokenization.max_length)[:1] if any(row["tags"]) else []
            middle = len(example.words) // 2
            halves = [replace(example, words=words) for words in (example.words[:middle], example.words[middle:])]
            left, right = self.encode(halves, tokenization)
            return parts(halves[0], left, first) + parts(halves[1], right, first + middle)

        untagged = [replace(example, entities=[], labels=[]) for example in examples]
        return [parts(*pair, 0) for pair in zip(untagged, self.encode(untagged, tokenization), strict=True)]

    def join(self, example: Example, rows: list[Encoded], predictions: list[Prediction]) -> Prediction:
        """Joins the parts' tags. A word without a token of its own is outside any entity."""
        numbers = [number for row in rows for number in itertools.compress(row["word"], row["begins_word"])]
        found = dict(zip(numbers, (tag for part in predictions for tag in part["prediction"]), strict=True))
        words, tags = example.words, [found.get(number, OUTSIDE) for number in range(len(example.words))]
        if not self.marks_entities:
            return {"prediction": tags, "words": words, "offsets": example.offsets}
        spans, kinds = entities_in(tags, example.place)
        offsets = [(example.offsets[span[0]][0], example.offsets[span[-1]][1]) for span in spans]
        entities = [f"{kind}: {example.text[start:end]}" for kind, (start, end) in zip(kinds, offsets, strict=True)]
        tags = as_bio(len(words), spans, kinds)
        return {"prediction": tags, "words": words, "entities": entities, "offsets": offsets}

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
        texts = ["prediction", "words", *["entities"] * self.marks_entities]
        return dict.fromkeys(texts, "list of string") | {"offsets": "list of list of int32"}


def _tokenize_words(sentences: list[list[str]], tokenization: "Tokenization") -> list[dict[str, Any]]:
    """Tokenizes each sentence as one text, and says where in it each token lies."""
    texts, tokenizer = list(map(" ".join, sentences)), tokenization.tokenizer
    if tokenizer.is_fast:
        return tokenization.tokenize(texts, return_offsets_mapping=True, return_special_tokens_mask=True)
    encodings = tokenization.tokenize(texts, return_special_tokens_mask=True)
    for words, tokens in zip(sentences, encodings, strict=True):  # a tokenizer in Python, such as ESM's, cannot say
        starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
        own = [(at, at + len(word)) for at, word in zip(starts, words, strict=False) for _ in tokenizer.tokenize(word)]
        if len(own) != tokens["special_tokens_mask"].count(0):
            raise UserError(f"The tokenizer of {tokenization.model_name} cannot say which word a token is of.")
        tokens["offset_mapping"] = [(0, 0) if is_added else own.pop(0) for is_added in tokens["special_tokens_mask"]]
    return encodings
