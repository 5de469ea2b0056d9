"""What predict.py does with its job: it surveys the input, labels it, and delivers results/RUN/predictions."""

import json
from dataclasses import asdict
from pathlib import Path

from htctune.data.corpus import Corpus, input_corpus
from htctune.data.encoder import Encoder
from htctune.data.survey import Survey, survey_input
from htctune.job.device import tuned_for_slot
from htctune.job.job import Job
from htctune.log import log
from htctune.prediction.labeller import Labeller
from htctune.prediction.output import Output
from htctune.storage.store import PREDICTIONS
from htctune.worker.predictor import Predictor


def read_input(job: Job, files: list[Path], encoder: Encoder) -> tuple[Corpus, Survey]:
    corpus = input_corpus(job.settings, files, encoder)

    def make_survey(folder: Path) -> None:
        (folder / "survey.json").write_text(json.dumps(asdict(survey_input(corpus, encoder))))

    survey = Survey(**json.loads((job.once(make_survey) / "survey.json").read_text()))
    corpus.reads_answers = bool(survey.answered)
    survey.kept_columns(job.settings.keep_columns)  # which refuses a wrong name before the model is loaded
    log.info(f"Input: {survey.describe()}.")
    for remark in survey.remarks:
        log.warning(remark)
    job.run.note_max_steps(survey.rows)
    return corpus, survey


def label(job: Job, corpus: Corpus, survey: Survey, predictor: Predictor) -> None:
    """Resumes, and saves on the clock and on SIGTERM."""
    settings, run = job.settings, job.run
    run.note_device(predictor.device_name, gpus=int(predictor.model.device.type == "cuda"))
    labeller = Labeller(predictor, job, survey.rows)
    output = Output(corpus, survey, survey.kept_columns(settings.keep_columns))

    def write(folder: Path) -> None:
        output.write(folder / settings.output_name(), labeller.answered(corpus))

    with tuned_for_slot(settings.deterministic):
        run.deliver(write, kind=PREDICTIONS)
    summary = output.summary(predictor.encoder.max_length, predictor.new_tokens, labeller.heed_signal)
    run.note_test(summary | {"precision": labeller.ledger.precision})
    job.finish(labeller.ledger.save)
    where = f"go to {run.model_url}" if run.model_url else f"are in results/{settings.run}/{PREDICTIONS}"
    log.info(f"Finished. The predictions {where}.")
