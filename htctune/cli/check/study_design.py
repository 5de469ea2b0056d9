"""Checks what a study needs beyond its runs: scores that can be compared, and a corpus that can be labelled."""

from typing import TYPE_CHECKING

from htctune.cli.check.findings import Findings
from htctune.cli.study.study_plan import Study
from htctune.data.corpus.input_files import find_input
from htctune.data.corpus.items import input_corpus
from htctune.data.corpus.survey import survey_input
from htctune.models.training_note import note_of
from htctune.settings.prediction import make_prediction_settings
from htctune.tasks.as_trained import as_noted

if TYPE_CHECKING:
    from htctune.tasks.model_tokenization import ModelTokenization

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


def check_corpus(study: Study, tokenization: "ModelTokenization", labels: list[str], findings: Findings) -> None:
    """Reads the corpus as the chosen model will, with the tokenizer that it starts from."""
    from htctune.data.preparation import while_there_is_time

    training = tokenization.task.settings
    with findings.about("predict"):
        values = {name: value for name, value in (study.predict or {}).items() if name not in ("jobs", "script")}
        settings = make_prediction_settings(study.name, values | {"model_name_or_path": training.model_name_or_path})
        settings = as_noted(settings, note_of(training, tokenization.is_chat))
        survey = survey_input(
            input_corpus(type(tokenization.task)(settings), find_input(settings), labels),
            tokenization,
            while_there_is_time,
        )
        survey.kept_columns(settings.keep_columns)
        findings.add("predict", f"Read {survey.describe()}.")
        for remark in survey.remarks:
            findings.add("predict", remark, "warning")
