"""Scores the delivered model on the test data, from its folder, as predict.py would."""

from dataclasses import replace
from pathlib import Path

import xxhash

from htctune.data.corpus.test_set import TestSet
from htctune.job.checkpoints.side_archive import SideArchive
from htctune.job.job import BaseJob
from htctune.log import log
from htctune.models.source import ADAPTER_CONFIG, ModelSource
from htctune.predict.output import Output
from htctune.predict.prediction_precision import is_ruled_out, precision_so_far
from htctune.predict.predictor import Predictor
from htctune.storage.store import TEST_PREDICTIONS
from htctune.tasks.model_tokenization import ModelTokenization


def run_test(job: BaseJob, test: TestSet, trained: ModelTokenization) -> None:
    settings, run = trained.task.settings, job.run
    # Predictions are reused only for the same weights, the same rows and the same way of predicting.
    ingredients = [run.record.id, job.step, settings.merge_lora, test.pin, settings.max_new_tokens]
    key = xxhash.xxh64_hexdigest(repr([*ingredients, settings.answer_pattern]).encode())
    if run.record.test.get("key") == key and (job.results / TEST_PREDICTIONS).exists():
        log.info("The model has been tested on this data already.")
        return

    source = _delivered(run.delivered, trained.model, bool(settings.load_in_4bit))
    # Its template now has the system prompt, and no adapter is to be trained.
    task = type(trained.task)(replace(settings, system_prompt=None, lora_rank=0))
    tokenization = ModelTokenization(source, task, trained.rules)
    tokenization.is_chat = trained.is_chat
    # A half precision that training was asked for does not count, since predict.py would not know of it.
    arguments = {name: False for name in ("bf16", "fp16", "tf32") if settings.trainer.get(name) is False}
    saver = SideArchive(job, f"test-{key}")
    if is_ruled_out(precision_so_far(saver.resume_from), arguments):  # --start_over would cost the training too
        saver.resume_from = None
    arguments["use_cpu"] = bool(settings.trainer.get("use_cpu"))
    predictor = Predictor(tokenization, arguments, precision_so_far(saver.resume_from))
    loop = predictor.loop(saver, test.survey.rows)
    output = Output(task, test.corpus, test.survey, test.survey.columns, marks_trained=bool(test.survey.trained_on))
    draft = run.claim.private(job.results) / TEST_PREDICTIONS
    output.write(draft, loop.predicted(test.corpus))

    summary = output.summary(tokenization.max_length, predictor.new_tokens, loop.heed_signal)
    summary |= {"precision": predictor.first_precision}
    with run.replacer.writing(job.results / TEST_PREDICTIONS) as final:
        draft.replace(final)
    run.note_test(
        {"key": key, "data": settings.test_file or settings.test_split, "pin": test.pin} | test.seen | summary
    )
    log.info(f"Each test row's prediction is in results/{settings.run}/{TEST_PREDICTIONS}.")


def _delivered(folder: Path, base: ModelSource, in_4_bits: bool) -> ModelSource:
    if in_4_bits and (folder / "adapter").exists():  # the merged weights would not fit the GPU
        return ModelSource("the delivered model", None, folder, pin="", adapter=folder / "adapter", base=base)
    adapter = folder if (folder / ADAPTER_CONFIG).exists() else None
    own = ModelSource("", None, folder, pin="") if (folder / "config.json").exists() else base
    return replace(own, adapter=adapter, name=base.name if own is base else "the delivered model")
