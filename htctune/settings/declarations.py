"""Every setting of a run, declared once. Flags, recipes, --help and docs/settings.md all follow this file."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from htctune.settings.arguments import DERIVED_ARGUMENTS, fixed_arguments

# Names for characters that are awkward to type in a shell or a submit file.
SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "bar": "|", "space": " "}
QUOTES = {"none": "", "single": "'", "double": '"'}


def setting(default: Any, help: str, *, may_change: bool = False, minimum: float | None = None) -> Any:
    """Declares a setting. With `may_change`, it can differ between the starts of one run."""
    return field(default=default, metadata={"help": help, "may_change": may_change, "minimum": minimum})


@dataclass
class JobSettings:
    """What any script that calls `htctune.start` understands."""

    run: str
    checkpoint_minutes: float | None = setting(
        None, "Time between checkpoints. Default: 20 with staging, 60 without.", may_change=True, minimum=0
    )
    use_wandb: bool = setting(False, "Log to Weights & Biases. Short form: -w.", may_change=True)
    start_over: bool = setting(
        False, "Delete this run's checkpoints, move its model aside, and begin again.", may_change=True
    )
    deterministic: bool = setting(
        False, "Use only deterministic kernels, so that resume is exact on a GPU too.", may_change=True
    )
    pause_at_step: float | None = setting(
        None,
        "Save and end the job at this step, or at this fraction of the run. Submit again to go on.",
        may_change=True,
        minimum=0,
    )


def step_of_pause(pause_at_step: float, max_steps: int) -> int:
    """Works out the step. Below 1, the setting is a fraction of the run, as Trainer's eval_steps is."""
    return int(pause_at_step) if pause_at_step >= 1 else max(1, round(pause_at_step * max_steps))


@dataclass
class Settings(JobSettings):
    """What train.py understands. Paths may change because a run is tied to their content instead."""

    # The model
    task: str = setting("classification", "What the model learns: one of the tasks below.")
    model_name_or_path: str = setting(
        "", "A Hub id or a folder. Default: a small model that suits the task.", may_change=True
    )
    model_revision: str | None = setting(None, "The model's branch, tag or commit on the Hub.")
    max_length: int = setting(512, "The most tokens in a row, or the model's own limit if that is lower.", minimum=4)
    max_target_length: int | None = setting(None, "The most tokens in a seq2seq target. Default: 512.", minimum=2)
    system_prompt: str | None = setting(None, "The system prompt for chats that have none. The model keeps it.")

    # LoRA and large models
    lora_rank: int = setting(0, "Train a LoRA adapter of this rank. 0 trains all weights.", minimum=0)
    lora_alpha: int | None = setting(None, "LoRA's scale. Default: twice the rank.", minimum=1)
    lora_dropout: float | None = setting(None, "LoRA's dropout. Default: 0.", minimum=0)
    lora_modules: list[str] | None = setting(None, "The layers that get an adapter. Default: all linear ones.")
    merge_lora: bool = setting(False, "Deliver a merged model, with the adapter in model/adapter.", may_change=True)
    load_in_4bit: bool | None = setting(None, "Quantize the adapter's base to 4 bits (QLoRA), for a smaller GPU.")
    fsdp: bool | None = setting(
        None, "Shard the model, its gradients and its optimizer over the job's GPUs.", may_change=True
    )

    # Where the data is
    train_file: str | None = setting(
        None, "A file, a folder, or a pattern such as 'data/*.csv'. Default: the bundled sample.", may_change=True
    )
    validation_file: str | None = setting(None, "The validation data, as a file or a pattern.", may_change=True)
    test_file: str | None = setting(None, "The test data, on which the delivered model is scored.", may_change=True)
    dataset_name: str | None = setting(None, "A Hub data set, in place of files.", may_change=True)
    dataset_config: str | None = setting(None, "The data set's configuration.")
    train_split: str = setting("train", "The split to train on. A slice such as 'train[:5000]' works.")
    validation_split: str | None = setting(None, "The split to validate on. Default: `validation`, if it exists.")
    test_split: str | None = setting(None, "The split to test on.", may_change=True)

    # How it is read
    encoding: str = setting("utf-8", "The encoding of text files, such as cp1252 or utf-16.")
    columns: list[str] | None = setting(None, "The columns of a table that has no header, such as text,label,id.")
    separator: str | None = setting(None, "The character between a table's cells, or tab. Default: as in the header.")
    quote: str | None = setting(None, "The quotes around a table's cell: double, single or none. Default: double.")
    text_column: str = setting("text", "The column of the text, or of its list of words.")
    text_pair_column: str | None = setting(None, "The column of a second text, for pairs.")
    label_column: str = setting("label", "The column of the label, the number or the tags.")
    label_columns: list[str] | None = setting(None, "For multi_label: a column of 0 and 1 for each label.")
    label_separator: str | None = setting(
        None, "What separates several labels in a cell. '' keeps each cell whole. Default: , ; or |."
    )
    missing_values: list[str] | None = setting(
        None, "The labels that mean 'not labelled', such as NA,-99. '' keeps such cells as labels."
    )
    tagging: Literal["entities", "words"] | None = setting(
        None, "Whether tags mark entities, or are the classes of single words. Default: by the tags."
    )
    word_pattern: str | None = setting(None, "A regular expression for a word of a plain text. Default: by the data.")
    prompt_column: str | None = setting(None, "The column of the prompt. Default: `prompt`.")
    completion_column: str | None = setting(None, "The column of the text to generate. Default: `completion`.")
    allow_unknown_tokens: bool = setting(
        False, "Go on although the model's vocabulary lacks much of the text.", may_change=True
    )

    # How the validation rows are chosen
    validation_share: float = setting(0.1, "The fraction of rows to validate on, if none are given.", minimum=0)
    group_column: str | None = setting(None, "Keep rows with the same value here, such as a speaker, together.")
    folds: int | None = setting(None, "For cross-validation: the number of folds.", minimum=2)
    fold: int | None = setting(None, "The fold to validate on, counted from 1.", minimum=1)

    # Training
    batch_size: int = setting(16, "The rows in each optimizer step, on all GPUs together.", minimum=1)
    token_budget: int | None = setting(
        None, "The most tokens in one forward pass. Default: derived from the device.", minimum=1
    )
    fit_head: bool | None = setting(
        None, "Fit the head to the untouched model's outputs before the first step. Default: if the head is new."
    )
    class_weights: Literal["balanced", "none"] | None = setting(None, "With `balanced`, rare classes count more.")
    early_stopping_patience: int | None = setting(
        None, "Stop after this many evaluations without a gain, and keep the best model.", minimum=1
    )
    trainer: dict[str, Any] = field(default_factory=dict)  # passed on to TrainingArguments

    # Predictions
    all_scores: bool | None = setting(None, "Add a column score_LABEL for each class to predictions.", may_change=True)
    max_new_tokens: int | None = setting(
        None, "The most tokens to generate. Default: 256, or --max_target_length.", may_change=True, minimum=1
    )
    answer_pattern: str | None = setting(
        None, "A regular expression for the part of a text that must match exactly.", may_change=True
    )

    def table_characters(self) -> tuple[str | None, str | None]:
        """Returns the separator and the quote, which is empty if there is none."""
        separator = self.separator and SEPARATORS.get(self.separator.lower(), self.separator)
        return separator, self.quote and QUOTES.get(self.quote.lower(), self.quote)

    def of_training(self) -> set[str]:
        """Returns the names of the settings that have no say in how the data is read and tokenized."""
        lora = {"lora_rank", "lora_alpha", "lora_modules", "lora_dropout", "load_in_4bit"}
        steps = {"batch_size", "token_budget", "early_stopping_patience", "class_weights", "fit_head"}
        return {*self.trainer, *lora, *steps, "fold"}

    def fill_in(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """Sets those of the defaults for which no flag was given, and returns them."""
        used = {name: value for name, value in defaults.items() if vars(self).get(name, self.trainer.get(name)) is None}
        for name, value in used.items():
            (vars(self) if name in vars(self) else self.trainer)[name] = value
        return used

    def identity(self) -> dict[str, Any]:
        """Returns the settings that shape the result, and so must be the same at every start."""
        own = {f.name: getattr(self, f.name) for f in fields(self) if not f.metadata.get("may_change", True)}
        own |= {name: self.trainer.get(name) for name in DERIVED_ARGUMENTS}  # even if it equals the library's default
        return {name: value for name, value in own.items() if value is not None} | fixed_arguments(self.trainer)
