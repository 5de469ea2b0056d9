"""The settings of predict.py: its own, and those of train.py that say how to read data."""

import difflib
import sys
from dataclasses import dataclass, fields
from typing import Any, Literal

from htctune.settings.declarations import Settings, setting
from htctune.settings.flags import help_for, raise_all, read_values, run_name, typed_values
from htctune.settings.mistakes import mistakes_in_reading

SHARED = (
    "model_name_or_path model_revision task max_length system_prompt max_new_tokens answer_pattern all_scores "
    "text_column label_column label_columns prompt_column completion_column "
    "encoding columns separator quote token_budget use_cpu bf16 fp16 checkpoint_minutes start_over deterministic"
).split()

INPUT_COLUMNS = ("text_column", "prompt_column")
OF_READING = "text_pair_column label_separator missing_values tagging word_pattern allow_unknown_tokens".split()
LABEL_COLUMNS = ("label_column", "label_columns", "completion_column")


@dataclass
class PredictionSettings(Settings):
    """What predict.py understands."""

    model_name_or_path: str = setting("", "A model that the kit delivered, or a Hub id.", may_change=True)
    task: str = setting("", "Default: what the model was trained for.")
    max_length: int = setting(0, "The most tokens to read of a row. Default: as in training.", minimum=4)
    token_budget: int | None = setting(
        None, "The most tokens in one batch. Default: derived from the device.", may_change=True, minimum=1
    )

    input_file: str = setting("", "The file or folder to label, or a pattern such as 'corpus/*.csv'.", may_change=True)
    keep_columns: list[str] | None = setting(
        None, "The columns to copy to the output. Default: all but the text.", may_change=True
    )
    output_format: Literal["csv", "jsonl", "parquet"] = setting("csv", "csv, jsonl or parquet.", may_change=True)
    use_cpu: bool = setting(False, "Do not use the GPU.", may_change=True)
    bf16: bool | None = setting(None, "Compute in bf16. Default: as the weights were saved.")
    fp16: bool | None = setting(None, "Compute in fp16.")
    load_in_4bit: bool | None = setting(
        None, "Quantize the model to 4 bits. Default: only an adapter that was trained so."
    )
    is_shard: bool = setting(False, "Leave the scoring to `htctune predict`, which sets this.", may_change=True)

    # No settings: which ones the user gave, and whether the model takes a text as a question in a chat.
    given: tuple[str, ...] = ()
    is_chat: bool = False

    def identity(self) -> dict[str, Any]:
        shaping = [name for name, field in FIELDS.items() if not field.metadata["may_change"]]
        values = {name: getattr(self, name) for name in [*shaping, "max_new_tokens", "all_scores"]}
        return {name: value for name, value in values.items() if value or value is False}

    def output_name(self, part: int = 1) -> str:
        return f"part-{part:04}.{self.output_format}"


_ALL = {field.name: field for field in fields(PredictionSettings)}
FIELDS = {
    name: _ALL[name]
    for name in ("input_file", "keep_columns", "output_format", "load_in_4bit", *SHARED, *OF_READING, "is_shard")
}


def read_prediction_settings(arguments: list[str]) -> PredictionSettings:
    """Reads `RUN [flags]` for predict.py."""
    if {"-h", "--help"} & set(arguments):
        print("Usage: HTCTUNE_SCRIPT=predict.py ./run.sh RUN --model_name_or_path MODEL --input_file PATTERN [flags]\n")
        print("\n".join(map(help_for, FIELDS.values())))
        sys.exit(0)
    return make_prediction_settings(run_name(arguments), read_values(arguments[1:]))


def make_prediction_settings(run: str, values: dict[str, Any]) -> PredictionSettings:
    typed, problems = typed_values({name: value for name, value in values.items() if name in FIELDS}, FIELDS)
    for name in sorted(values.keys() - FIELDS.keys()):
        nearest = difflib.get_close_matches(name.lower(), FIELDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else "See docs/settings.md."
        problems.append(f"predict.py has no setting named {name}. {hint}")
    problems += [f"predict.py needs --{name}." for name in ("model_name_or_path", "input_file") if name not in values]
    settings = PredictionSettings(run, **typed, given=tuple(typed))
    if settings.bf16 and settings.fp16:
        problems.append("Set bf16 or fp16, not both.")
    raise_all([*problems, *mistakes_in_reading(settings)])
    return settings
