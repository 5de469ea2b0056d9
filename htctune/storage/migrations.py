"""Opens what earlier releases have stored. The rest of the package sees only today's forms, and a run's `Rules`."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

RULES = 3  # the version of the rules that a new run gets


@dataclass(frozen=True)
class Rules:
    """How a run reads its data, splits it and adapts its model. A run keeps the rules that it began under."""

    version: int = RULES
    refuses_ambiguous_rows: bool = True
    merges_label_spellings: bool = True
    reads_side_columns: bool = True  # such as a chat's system prompt
    keeps_equal_texts_together: bool = True  # on one side of the validation split
    refuses_lost_output_layer: bool = True
    chooses_adapter_layers: bool = True  # or else leaves that to peft
    holds_out_in_proportion: bool = True  # and by each row's text, where it was at random by its place in the file
    validates_on_unseen_rows: bool = True
    refuses_doubtful_data: bool = True  # such as a class NA, or text that the model cannot read
    knows_exports: bool = True  # such as the extra headers of Qualtrics, and the layers of a CoNLL file
    infers_words: bool = True  # whether tags mark entities, and where a script without spaces is cut
    decoding_errors: str = "strict"
    earlier_data: dict[str, Any] = field(default_factory=dict)  # as the run's last start has described it
    defaults: dict[str, Any] | None = None  # that the run began with, in place of those of settings/defaults.py


NEW_RUN = Rules()


def rules_of_begun_run(version: int, data: dict[str, Any], defaults: dict[str, Any] | None = None) -> Rules:
    return Rules(
        version=version,
        refuses_ambiguous_rows=version >= 2,
        merges_label_spellings=version >= 2,
        reads_side_columns=version >= 2,
        keeps_equal_texts_together=version >= 2,
        refuses_lost_output_layer=version >= 2,
        chooses_adapter_layers=version >= 2,
        holds_out_in_proportion=version >= 3,
        validates_on_unseen_rows=version >= 3,
        refuses_doubtful_data=version >= 3,
        knows_exports=version >= 3,
        infers_words=version >= 3,
        decoding_errors="replace",  # a column that is not used may hold any bytes
        earlier_data=data,
        defaults=defaults,
    )


def upgrade_record(values: dict[str, Any]) -> None:
    """Completes the content of a run.json."""
    if values["format"] == 1 and values["starts"]:  # it kept the libraries' versions only for the last start
        values["starts"][-1]["versions"] = values.get("versions", {})
    settings = values.get("settings", {})
    if values.get("rules", 1) < 3 and "learning_rate" in settings:  # a run of train.py, whose defaults were fixed
        values["defaults"] = earlier_defaults(settings["learning_rate"] == 2e-4 and settings.get("lora_rank"))


def earlier_defaults(is_lora: bool) -> dict[str, Any]:
    return {"learning_rate": 2e-4 if is_lora else 5e-5, "num_train_epochs": 3, "warmup_steps": 0, "fit_head": False}


def discards_all_earlier_runs(record_format: int, settings: dict[str, Any]) -> bool:
    """Tells whether the record is of a --start_over in format 1, which does not list the runs that it discarded."""
    return record_format == 1 and bool(settings.get("start_over"))


def has_unlisted_model(record_format: int, model: Path) -> bool:
    """Tells whether a run of format 1, which did not list its model's files, has its weights."""
    return record_format == 1 and any(model.glob("*.safetensors"))


def rename_prepared_data(record_format: int, run_id: str, archive: Path) -> None:
    """Gives prepared data the name `archive`. Format 1 named it after the run."""
    if record_format == 1:
        with suppress(FileNotFoundError):
            archive.with_name(f"prepared-{run_id}.tar").replace(archive)


def training_settings_beside(model: Path) -> dict[str, Any]:
    """Reads the settings from the run.json beside a model. Format 1 noted none of them in the model itself."""
    record = model.with_name("run.json") if model.name == "model" else None
    with suppress(OSError, ValueError):
        return json.loads(record.read_bytes()).get("settings", {}) if record else {}
    return {}
