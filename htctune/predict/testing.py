"""What follows the training: the test, its baseline, and the predictions for the validation rows."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from htctune.data.corpus.items import Item
from htctune.data.corpus.split_rows import SplitRows
from htctune.data.corpus.test_set import TestSet
from htctune.data.formats.writers import require_writable
from htctune.errors import UserError
from htctune.job.checkpoints.side_archive import SideArchive
from htctune.job.job import BaseJob
from htctune.log import log, with_intervals
from htctune.predict.delivered_model import DeliveredModel
from htctune.predict.output import OF_A_MODEL, TRUNCATED, Output
from htctune.predict.table import Table
from htctune.storage.store import BASELINE_PREDICTIONS, TEST_PREDICTIONS, VALIDATION_PREDICTIONS
from htctune.tasks.metrics.scoring import BASELINE, loses_to_baseline
from htctune.tasks.model_tokenization import ModelTokenization
from htctune.trainer.task_loss import Prediction

BASELINE_BATCH = 1000
PATIENCE_SECONDS = 30  # most runs' validation rows take less, and are not worth the wait for another slot


def after_training(job: BaseJob, trained: ModelTokenization, rows: SplitRows, test: TestSet | None) -> None:
    model = DeliveredModel(job, trained)
    if test:
        _test(job, model, test)
    if test and "train" in rows.keys and not model.task.generates:
        _test_baseline(job, model, test, rows)
    # To generate would take long, and a model that needs --fsdp may not fit one GPU.
    if "validation" in rows.keys and not (model.task.generates or model.settings.fsdp):
        try:
            _predict_validation_rows(job, model, rows)
        except UserError as error:  # which must not fail a run whose model is delivered
            log.warning(f"There is no {VALIDATION_PREDICTIONS}. {error}")


def _test(job: BaseJob, model: DeliveredModel, test: TestSet) -> None:
    key, settings = model.key_for(test.pin), model.settings
    if job.run.record.test.get("key") == key and (job.results / TEST_PREDICTIONS).exists():
        log.info("The model has been tested on this data already.")
        return
    loop, predictor = model.loop(SideArchive(job, f"test-{key}"), test.survey.rows), model.predictor
    output = Output(
        test.corpus, test.survey, test.survey.columns, model.task.prediction_types() | OF_A_MODEL, is_test=True
    )
    with _writing(job, TEST_PREDICTIONS) as draft:
        output.write(draft, loop.predicted(test.corpus))
        summary = output.summary(predictor.tokenization.max_length, predictor.new_tokens, loop.heed_signal)
    data = {"key": key, "data": settings.test_file or settings.test_split, "pin": test.pin}
    job.run.note_test(data | test.seen | summary | {"precision": predictor.first_precision})
    log.info(f"Each test row's prediction is in results/{settings.run}/{TEST_PREDICTIONS}.")


def _test_baseline(job: BaseJob, model: DeliveredModel, test: TestSet, rows: SplitRows) -> None:
    from htctune.predict.baseline import BASELINES  # which imports scikit-learn, too slow for every job

    kind, tested = BASELINES.get(model.task.metrics), job.run.record.test
    is_done = "baseline_rows" in tested and (job.results / BASELINE_PREDICTIONS).exists()
    if not (kind and tested.get("metrics")) or is_done:
        return
    heed_signal = SideArchive(job, "test-baseline").heed_signal
    training = ((item.example, item.label) for item in rows.read("train", heed_signal) if item.example)
    baseline = kind(training, len(test.corpus.labels.seen) if test.corpus.labels else 1)

    def predicted(items: Iterator[Item]) -> Iterator[tuple[Item, Prediction]]:
        while batch := list(itertools.islice(items, BASELINE_BATCH)):
            heed_signal()
            predictions = iter(baseline.predict([item.example for item in batch if item.example]))
            yield from ((item, next(predictions) if item.example else {}) for item in batch)

    output = Output(test.corpus, test.survey, test.survey.columns, {"prediction": "string"}, is_test=True)
    with _writing(job, BASELINE_PREDICTIONS) as draft:
        output.write(draft, predicted(iter(test.corpus)))
        scores = output.scores(heed_signal).get("metrics", {})
    metrics = tested["metrics"] | {BASELINE + name.removeprefix("test_"): value for name, value in scores.items()}
    lost = loses_to_baseline(metrics, model.task.metrics.higher_is_better)
    told = {name: list(dict.fromkeys([*tested.get(name, []), *lost])) for name in ("warnings", "remarks")}
    job.run.note_test(tested | told | {"metrics": metrics, "baseline_rows": baseline.rows})
    log.info(f"The baseline is a linear model on TF-IDF, trained on {baseline.rows:,} of the same training rows.")
    for line in with_intervals({name: metrics[name] for name in metrics if name.startswith(BASELINE)}).values():
        log.info(line)
    for warning in lost:
        log.warning(warning)


def _predict_validation_rows(job: BaseJob, model: DeliveredModel, rows: SplitRows) -> None:
    saver = SideArchive(job, f"test-{model.key_for('validation')}", PATIENCE_SECONDS)
    columns, count = dict[str, None](), 0
    for item in rows.read("validation", saver.heed_signal):
        columns, count = columns | dict.fromkeys(item.record), count + 1
        require_writable(item.row, len(columns))
    loop = model.loop(saver, count)
    predicted = loop.predicted(rows.read("validation", loop.heed_signal))
    with _writing(job, VALIDATION_PREDICTIONS) as draft:
        table = Table(list(columns), [*model.task.prediction_types(), *OF_A_MODEL])
        table.write(draft, ((item.record, each | {TRUNCATED: "is_cut" in each}) for item, each in predicted), None)
    log.info(f"Each validation row's prediction is in results/{model.settings.run}/{VALIDATION_PREDICTIONS}.")


@contextmanager
def _writing(job: BaseJob, name: str) -> Iterator[Path]:
    """Gives a draft in this job's own folder, so that a kill leaves nothing behind in results/RUN."""
    yield (draft := job.run.claim.private(job.results) / name)
    with job.run.replacer.writing(job.results / name) as final:
        draft.replace(final)
