"""Checks what a study needs beyond its runs: scores that can be compared, and a corpus that can be labelled."""

from pathlib import Path
from typing import Any

from htctune.access.check.findings import Findings
from htctune.access.study.plan import Study
from htctune.data.corpus import input_corpus
from htctune.data.inputs import find_input
from htctune.data.survey import survey_input
from htctune.data.trained import as_noted, note_of
from htctune.settings import Settings
from htctune.settings.prediction import make_prediction_settings
from htctune.settings.script import names_in

OF_THE_SPLIT = ("data_seed", "validation_file", "validation_split", "validation_share", "group_column", "label_column")
OF_THE_LOSS = ("label_smoothing_factor", "class_weights", "model_name_or_path")


def check_fairness(study: Study, findings: Findings) -> None:
    first, *others = study.values.values()
    varied = {name for values in others for name in values if values[name] != first.get(name)}
    splitting = {*OF_THE_SPLIT, *([] if first.get("validation_file") else ["train_file"])}
    for name in sorted(varied & splitting):
        findings.add(
            "study", f"With another {name}, a setting is scored on other rows, which may be easier.", "warning"
        )
    for name in sorted(varied.intersection(OF_THE_LOSS)) if study.metric == "eval_loss" else []:
        findings.add("study", f"With another {name}, the loss may be on another scale. Yet it is chosen by.", "warning")


def check_own_script(study: Study, script: Path, findings: Findings) -> None:
    names, metric = names_in(script), study.metric.removeprefix("eval_")
    if study.search[1:] and "train" not in names:
        findings.add("study", f"Halving needs a Trainer, and {script} never calls job.train.", "problem")
    if metric != "loss" and not any(metric in name for name in names):
        findings.add("study", f"The study chooses by {study.metric}, which {script} does not mention.", "warning")


def check_corpus(study: Study, training: Settings, encoder: Any, labels: list[str], findings: Findings) -> None:
    """Reads it as the chosen model will, with the tokenizer that it starts from."""
    from htctune.data.prepare import while_there_is_time

    with findings.about("predict"):
        values = {name: value for name, value in (study.predict or {}).items() if name not in ("jobs", "script")}
        settings = make_prediction_settings(study.name, values | {"model_name_or_path": training.model_name_or_path})
        settings = as_noted(settings, note_of(training, encoder.is_chat))
        survey = survey_input(
            input_corpus(settings, find_input(settings), encoder, labels), encoder, while_there_is_time
        )
        survey.kept_columns(settings.keep_columns)
        findings.add("predict", f"Read {survey.describe()}.")
        for remark in survey.remarks:
            findings.add("predict", remark, "warning")
