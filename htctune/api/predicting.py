"""The steps of predict.py: it surveys the input, loads the model, and delivers results/RUN/predictions."""

import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from htctune.api.finding import InputFiles
from htctune.api.starting import Job
from htctune.data.corpus.items import Corpus, input_corpus
from htctune.data.corpus.survey import Survey, survey_input
from htctune.job.machine.device import tuned_for_slot
from htctune.log import log
from htctune.models.source import ModelSource
from htctune.models.training_note import texts_of_model
from htctune.predict.loop import finish_predictions
from htctune.predict.output import OF_A_MODEL, Output
from htctune.predict.prediction_precision import precision_so_far
from htctune.predict.predictor import Predictor
from htctune.settings.prediction import PredictionSettings
from htctune.storage.store import PREDICTIONS, TO_SCORE
from htctune.tasks import Task
from htctune.tasks.metrics.scoring import hint_at_estimate
from htctune.tasks.model_tokenization import ModelTokenization


@dataclass
class Input:
    corpus: Corpus
    survey: Survey
    tokenization: ModelTokenization


def read_input(job: Job[PredictionSettings], files: InputFiles, model: ModelSource, task: Task) -> Input:
    """Reads all of the input once, so that a bad row shows before any work is spent."""
    tokenization = ModelTokenization(model, task)
    corpus = input_corpus(task, files.paths, tokenization.class_names(), texts_of_model(model))

    def make_survey(folder: Path) -> None:
        (folder / "survey.json").write_text(json.dumps(asdict(survey_input(corpus, tokenization))))

    survey = Survey(**json.loads((job.once(make_survey) / "survey.json").read_text()))
    corpus.reads_labels = bool(survey.labelled or job.settings.is_shard) and survey.can_read_labels
    survey.kept_columns(job.settings.keep_columns)  # which refuses a wrong name before the model is loaded
    log.info(f"Input: {survey.describe()}.")
    for remark in survey.remarks:
        log.warning(remark)
    job.run.note_max_steps(survey.rows)
    return Input(corpus, survey, tokenization)


def load_predictor(job: Job[PredictionSettings], rows: Input) -> Predictor:
    """Loads the model, which is then `predictor.model`. On any device, it keeps the precision of earlier starts."""
    arguments = {"use_cpu": job.settings.use_cpu, "bf16": job.settings.bf16, "fp16": job.settings.fp16}
    return Predictor(rows.tokenization, arguments, precision_so_far(job.resume_from))


def write_predictions(job: Job[PredictionSettings], rows: Input, predictor: Predictor) -> None:
    """Predicts every row, saves on the clock and on SIGTERM, and finishes the job."""
    settings, run = job.settings, job.run
    run.note_device(predictor.device_name, gpus=int(predictor.model.device.type == "cuda"))
    loop = predictor.loop(job, rows.survey.rows)
    kept, added = rows.survey.kept_columns(settings.keep_columns), predictor.task.prediction_types() | OF_A_MODEL
    output = Output(rows.corpus, rows.survey, kept, added)

    def write(folder: Path) -> None:
        with ExitStack() as files:
            if settings.is_shard:
                output.to_score = files.enter_context((job.results / TO_SCORE).open("w"))
            output.write(folder / settings.output_name(), loop.predicted(rows.corpus))

    with tuned_for_slot(settings.deterministic):
        run.deliver(write, kind=PREDICTIONS)
    summary = output.summary(predictor.tokenization.max_length, predictor.new_tokens, loop.heed_signal)
    finish_predictions(job, loop, summary | {"precision": predictor.first_precision})
    if rows.corpus.labels and not (settings.is_shard or settings.tagging):
        log.info(hint_at_estimate(settings.run))
