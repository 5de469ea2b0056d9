"""Scores the delivered model on the test data, from its folder, as predict.py would."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import xxhash

from htctune.data.encoder import Encoder
from htctune.data.held_back import HeldBack, read_held_back
from htctune.data.prepare import Data
from htctune.data.sources import ADAPTER_CONFIG, DataSource, ModelSource
from htctune.job.aside import Aside
from htctune.job.job import Job
from htctune.log import log
from htctune.prediction.labeller import Labeller
from htctune.prediction.ledger import precision_so_far
from htctune.prediction.output import Output, require_libraries
from htctune.settings import Settings
from htctune.storage.store import TEST_PREDICTIONS
from htctune.worker.prediction_precision import is_ruled_out
from htctune.worker.predictor import Predictor


def read_test(settings: Settings, source: DataSource, encoder: Encoder, data: Data) -> Callable[[Job], None] | None:
    """Reads all of the test data, so that a mistake in it shows before the training. The result is for `job.train`."""
    if source.test_pin is None:
        return None
    test = read_held_back(settings, source, encoder, data)
    require_libraries(test.corpus, test.survey)
    log.info(f"Test data: {test.survey.describe()}.")
    for remark in test.survey.remarks:
        log.warning(remark)
    return partial(run_test, test=test, trained=encoder)


def run_test(job: Job, test: HeldBack, trained: Encoder) -> None:
    settings, run = job.settings, job.run
    # Answers are reused only for the same weights, the same rows and the same way of answering.
    ingredients = [run.record.id, job.step, settings.merge_lora, test.pin, settings.max_new_tokens]
    key = xxhash.xxh64_hexdigest(repr([*ingredients, settings.answer_pattern]).encode())
    if run.record.test.get("key") == key and (job.results / TEST_PREDICTIONS).exists():
        log.info("The model has been tested on this data already.")
        return

    source = _delivered(run.delivered, trained.model, bool(settings.load_in_4bit))
    # Its template now has the system prompt, and no adapter is to be trained.
    encoder = Encoder(source, replace(settings, system_prompt=None, lora_rank=0), trained.task)
    encoder.is_chat = trained.is_chat
    # A half precision that training was asked for does not count, since predict.py would not know of it.
    arguments = {name: False for name in ("bf16", "fp16", "tf32") if settings.trainer.get(name) is False}
    saver = Aside(job, f"test-{key}")
    if is_ruled_out(precision_so_far(saver.resume_from), arguments):  # --start_over would cost the training too
        saver.resume_from = None
    arguments["use_cpu"] = bool(settings.trainer.get("use_cpu"))
    predictor = Predictor(settings, encoder, arguments, precision_so_far(saver.resume_from))
    labeller = Labeller(predictor, saver, test.survey.rows)
    output = Output(test.corpus, test.survey, kept=test.survey.columns)
    draft = run.claim.private(job.results) / TEST_PREDICTIONS
    output.write(draft, labeller.answered(test.corpus))

    summary = output.summary(encoder.max_length, predictor.new_tokens, labeller.heed_signal)
    summary |= {"precision": labeller.ledger.precision}
    with run.replacer.writing(job.results / TEST_PREDICTIONS) as final:
        draft.replace(final)
    run.note_test(
        {"key": key, "data": settings.test_file or settings.test_split, "pin": test.pin} | test.seen | summary
    )
    log.info(f"Each test row's prediction is in results/{settings.run}/{TEST_PREDICTIONS}.")


def _delivered(folder: Path, base: ModelSource, in_4_bits: bool) -> ModelSource:
    if in_4_bits and (folder / "adapter").exists():  # the merged weights would not fit the card
        return ModelSource("the delivered model", None, folder, pin="", adapter=folder / "adapter", base=base)
    adapter = folder if (folder / ADAPTER_CONFIG).exists() else None
    own = ModelSource("", None, folder, pin="") if (folder / "config.json").exists() else base
    return replace(own, adapter=adapter, name=base.name if own is base else "the delivered model")
