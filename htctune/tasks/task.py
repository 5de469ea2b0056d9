"""What a task has to say, and what most tasks share.

`htctune check` imports the tasks on the access point, which has no torch, and `train.py` imports them before it
has set up its process. So a task's file imports torch, and what needs torch, only inside a method.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, ClassVar

from htctune.data.columns import QUESTION_ROLES, Layout, fold
from htctune.data.examples import Example, text_to_judge
from htctune.data.labels import Labels
from htctune.data.model_facts import has_model
from htctune.data.rows import Encoded, Row
from htctune.data.sources import NOTE
from htctune.errors import UserError
from htctune.scores.scoring import Answer, Scoring
from htctune.settings import Settings

Tensor = Any  # torch's
Backward = Callable[[Tensor], None]
NO_LABEL = -100  # which torch's losses skip
WRITING_SETTINGS = ("prompt_column", "completion_column", "label_smoothing_factor", "max_new_tokens", "answer_pattern")

# Columns that show a file to be of another task's shape, and the flags that read it.
TELLING_COLUMNS = {
    "--task token_classification": ["tokens tags", "tokens ner_tags", "tokens labels"],
    "--task causal": ["messages", "conversations", "instruction output", "instruction response", "prompt completion"],
    "--task seq2seq": ["source target", "prompt completion"],
    "--task multi_label": ["text labels"],
    "--task classification, or for numbers --task regression": ["text label"],
}


class Task:
    """The class says how to read the data and load the model. The trainer makes an instance to compute with."""

    summary: ClassVar[str]  # for --help
    default_model: ClassVar[str]
    sample: ClassVar[str | None] = None  # the data file to use if none is named
    own_settings: ClassVar[tuple[str, ...]] = ()  # those that are refused with a task that does not list them
    column_advice: ClassVar[str] = "Name yours with the settings that end in _column."
    has_classes: ClassVar[bool] = False  # whether labels are collected from the data
    label_collector: ClassVar[type[Labels]] = Labels
    # All that `encode` may give. What it leaves out is stored as None.
    encoded_types: ClassVar[dict[str, str]] = {
        "input_ids": "list of int32",
        "token_type_ids": "list of int8",
        "label": "string",
        "trained": "list of bool",
    }

    model_class: ClassVar[str]  # its name in transformers
    lora_type: ClassVar[str]  # its name in peft
    always_merges: ClassVar[bool] = False  # whether an adapter alone would be of no use to `pipeline`
    packs_rows: ClassVar[bool] = False  # whether worker/packing.py may, which changes the draws of dropout
    runs_flat: ClassVar[bool] = False  # whether worker/flat.py may: `loss` gives the model each row's input_ids, once
    writes_text: ClassVar[bool] = False  # and so has to stop at the tokenizer's end token
    model_takes_target_count: ClassVar[bool] = False  # whether its own loss divides by `num_items_in_batch`
    higher_is_better: ClassVar[dict[str, bool]] = {"loss": False}  # for each metric
    main_metric: ClassVar[str] = "loss"  # by which runs are compared
    metric_modules: ClassVar[tuple[str, ...]] = ()  # of the libraries that compute them
    merged_dtype: ClassVar[str] = "auto"  # of a merged model; "auto" is that of its base

    scoring: ClassVar[type[Scoring] | None] = None  # of a test
    answer_types: ClassVar[dict[str, str]] = {"prediction": "string"}  # the columns that a prediction adds to its row

    # From a file's row to tokens

    @staticmethod
    def layouts(settings: Settings) -> list[Layout]:
        """The sets of columns that would do, best first."""
        raise NotImplementedError

    @classmethod
    def advice_for(cls, columns: Sequence[str]) -> str:
        """For a file with these columns, which fit no layout."""
        found = set(map(fold, columns))
        tasks = [
            flags
            for flags, shapes in TELLING_COLUMNS.items()
            if any(found >= set(map(fold, shape.split())) for shape in shapes)
        ]
        return f"Such columns go with {', or '.join(tasks)}. {cls.column_advice}" if tasks else cls.column_advice

    @staticmethod
    def example(row: Row, encoding: str) -> Example | None:
        """None drops the row, because something in it is empty."""
        raise NotImplementedError

    @staticmethod
    def set_up_tokenizer(tokenizer: Any, model_name: str) -> None:
        tokenizer.padding_side = "right"  # as in training, so that the saved model predicts alike

    @staticmethod
    def encode(examples: list[Example], encoder: Any) -> list[tuple[Encoded, bool]]:
        """For each example, its tokens and whether they were truncated."""
        raise NotImplementedError

    @staticmethod
    def parts(row: Encoded, max_length: int) -> list[Encoded]:
        """For a task that cuts a long row into several, in place of truncating it."""
        return [row]

    @staticmethod
    def check_rows(rows: Any, config: Any) -> list[str]:
        """Refuse training rows that this model cannot learn from, and return remarks on the others."""
        return []

    @staticmethod
    def check_labels(labels: Iterable[str], role: str) -> list[str]:
        """Likewise for the labels of a file that is only scored."""
        return []

    @staticmethod
    def show(row: Encoded, tokenizer: Any) -> str:
        """The row as `htctune check` prints it."""
        return repr(tokenizer.decode(row["input_ids"]))

    @staticmethod
    def targets(rows: list[Encoded]) -> int:
        """What the summed loss is divided by."""
        return len(rows)

    @staticmethod
    def has_targets(row: Encoded) -> bool:
        """False for a row that `encode` did not make, such as one without a label for `trainer.predict`."""
        return isinstance(row.get("label"), str)

    # From a row to predict to its answer

    @classmethod
    def question_layouts(cls, settings: Settings) -> list[Layout]:
        """Like `layouts`, for rows that come without their answer."""
        return [{role: each[role] for role in each if role in QUESTION_ROLES} for each in cls.layouts(settings)]

    @classmethod
    def question(cls, row: Row, encoding: str) -> Example | None:
        """With its right answer, if the row has one. None if it has no text."""
        if row.cells.keys() - QUESTION_ROLES and (example := cls.example(row, encoding)):
            return replace(example, is_answered=True)
        example = cls.unanswered(row, encoding)
        return example if example.text.strip() else None

    @staticmethod
    def unanswered(row: Row, encoding: str) -> Example:
        return text_to_judge(row, encoding)

    @staticmethod
    def truth(example: Example) -> Any:
        """The right answer, in the form of a `prediction`."""
        return example.label

    @staticmethod
    def check_question(example: Example, encoder: Any) -> None:
        """Refuse now what `encode_questions` would refuse when its turn comes."""

    @staticmethod
    def encode_questions(examples: list[Example], encoder: Any) -> list[tuple[list[Encoded], bool]]:
        """For each example, the rows that `predict` takes, most often one, and whether it was truncated."""
        return [([row], is_truncated) for row, is_truncated in encoder.tokenize_texts(examples)]

    @staticmethod
    def joined(example: Example, rows: list[Encoded], answers: list[Answer]) -> Answer:
        """The example's answer, from those to its rows."""
        return answers[0]

    # The model

    @staticmethod
    def was_learnt_by(config: dict[str, Any]) -> bool:
        """Whether a model that the kit has not trained is one for this task, by its config.json."""
        return False

    @staticmethod
    def classes_among(outputs: list[str]) -> list[str]:
        """The labels that `model_options` was given, from the names of the model's outputs."""
        return outputs

    @classmethod
    def model_class_for(cls, config: Any) -> str:
        return cls.model_class

    @classmethod
    def why_unfit(cls, config: Any) -> str | None:
        """Why a model with this config cannot learn the task, if it cannot."""
        if not has_model(cls.model_class_for(config), config):
            return f"{cls.model_class} has no model of the kind {config.model_type}"
        return None

    @classmethod
    def usage(cls, tokenizer: Any) -> str:
        """For the model card: the lines that use the model in `folder`."""
        return f"from transformers import {cls.model_class}\n\nmodel = {cls.model_class}.from_pretrained(folder)"

    @staticmethod
    def model_options(labels: list[str]) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {}

    @staticmethod
    def set_up_model(model: Any, tokenizer: Any, settings: Settings) -> None:
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # how a decoder finds a row's end

    # Loss, metrics and prediction

    @classmethod
    def watched_metric(cls) -> str:
        """The one that chooses the best model, unless --metric_for_best_model names another."""
        return cls.main_metric

    def __init__(self, model: Any, pad_id: int, smoothing: float, autocast: Callable[[], AbstractContextManager]):
        self.model, self.pad_id, self.smoothing, self.autocast = model, pad_id, smoothing, autocast
        self.class_weights: Tensor = None
        self.outcomes: list[Any] = []  # of each row of an evaluation
        self.start_evaluation()
        if missing := [name for name in self.metric_modules if not find_spec(name)]:
            raise UserError(f"This task's metrics need {missing[0]}. Build the image again, or run `make install`.")

    def fit(self, rows: Any, balances_classes: bool) -> None:
        """Take from the training rows what the loss needs to know of them all."""

    def balance(self, counts: Counter[str]) -> None:
        """Give each class the same weight in the loss, however few targets it has."""
        classes = self.model.config.id2label.values()
        self.weights = {name: counts.total() / len(counts) / counts.get(name, counts.total()) for name in classes}
        self.class_weights = self.zeros(1).new_tensor(list(self.weights.values()))

    def weight_of(self, rows: list[Encoded]) -> float:
        """What a training step's summed loss is divided by."""
        return self.targets(rows)

    def labels(self, row: Encoded) -> Any:
        """The row's `labels`, as the model's own loss takes them."""
        raise NotImplementedError

    def inputs(self, row: Encoded) -> dict[str, Any]:
        return {name: row[name] for name in ("input_ids", "token_type_ids") if row.get(name)}

    def logits(self, micro_batch: list[Encoded]) -> Tensor:
        with self.autocast():
            return self.model(**self._as_tensors([self.inputs(row) for row in micro_batch])).logits

    def loss(self, micro_batch: list[Encoded], backward: Backward | None = None) -> Tensor:
        """The summed loss. In training it goes to `backward`, and in an evaluation the rows are counted."""
        logits = self.logits(micro_batch)
        labels = self._as_tensors([{"labels": self.labels(row)} for row in micro_batch])["labels"]
        loss = self.summed_loss(logits, labels)
        if backward:
            backward(loss)
        else:
            self.count(logits, labels)
            self.outcomes += self.outcomes_of(micro_batch, logits)
        return loss.detach()

    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A sum and not a mean, so that micro-batches of any size add up to the whole batch."""
        from torch.nn.functional import cross_entropy

        smoothing, weights = (self.smoothing, self.class_weights) if self.model.training else (0.0, None)
        return cross_entropy(logits.float(), labels, weights, reduction="sum", label_smoothing=smoothing)

    def start_evaluation(self) -> None:
        """`tally` holds sums over an evaluation, so that no logits need to be kept."""
        self.tally = self.zeros(1)

    def count(self, logits: Tensor, labels: Tensor) -> None:
        """Add a micro-batch to `tally`."""

    def outcomes_of(self, micro_batch: list[Encoded], logits: Tensor) -> list[Any]:
        """For metrics that are no sums: each row's truth and guess, which `metrics` then finds in `outcomes`."""
        return []

    def metrics(self, loss: float) -> dict[str, float]:
        return {"loss": loss}

    def scores_of_guessing(self) -> dict[str, float]:
        """The F1s that a new head would have in this evaluation, if they are not 0."""
        return {}

    def predict(self, rows: list[Encoded], tokenizer: Any) -> list[Answer]:
        """For each row, a `prediction` as the data would spell it."""
        raise NotImplementedError

    def _as_tensors(self, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
        from htctune.worker.gpu import to_device

        return {name: to_device(tensor, self.model.device) for name, tensor in self._on_the_host(rows).items()}

    def _on_the_host(self, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
        from htctune.worker.micro_batches import collate

        return collate(rows, self.pad_id)

    def zeros(self, *shape: int) -> Tensor:
        import torch

        return torch.zeros(shape, device=self.model.device)


def texts_layout(settings: Settings) -> Layout:
    return {"text": settings.text_column} | ({"pair": settings.text_pair_column} if settings.text_pair_column else {})


def named_outputs(labels: list[str]) -> dict[str, Any]:
    """For `model_options`."""
    return {"id2label": dict(enumerate(labels)), "label2id": {label: index for index, label in enumerate(labels)}}


def is_built_for(config: dict[str, Any], *endings: str) -> bool:
    """For `was_learnt_by`: whether the model's class has one of these endings."""
    return any(name.endswith(endings) for name in config.get("architectures") or [])


def head_of(config: dict[str, Any]) -> tuple[int, str | None]:
    """Likewise the outputs of a head on whole texts, or 0, and its problem_type."""
    outputs = len(config.get("id2label") or "01") if is_built_for(config, "ForSequenceClassification") else 0
    return outputs, config.get("problem_type")


def example_input(tokenizer: Any) -> str:
    """For the model card: what `pipeline` is to be given."""
    takes_pairs = tokenizer.init_kwargs.get(NOTE, {}).get("text_pair_column")
    return '{"text": "Your text", "text_pair": "Its pair"}' if takes_pairs else '"Your text"'


def column(rows: Any, name: str) -> Iterable[Any]:
    """Of a data set, without reading its other columns, or of a list of rows."""
    return rows[name] if hasattr(rows, "column_names") else (row[name] for row in rows)
