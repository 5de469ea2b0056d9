"""Labels a corpus with a fine-tuned model, and resumes exactly where an eviction stopped it.

    HTCTUNE_SCRIPT=predict.py ./run.sh labels --model_name_or_path results/my-run/model --input_file 'data/corpus/*.csv'
    htctune predict my-run 'corpus/*.csv' --jobs 10

This file travels with each job, so change it freely: the image needs no rebuild.
"""

import os

import htctune
from htctune.data.inputs import find_input
from htctune.data.sources import find_model, find_pack
from htctune.data.trained import as_trained
from htctune.settings.prediction import read_prediction_settings
from htctune.storage.archive import fingerprint
from htctune.tasks import TASKS


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    # From here on, a signal or an error ends the process with the exit code that train.sub expects.
    job = htctune.start(read_prediction_settings)
    files = find_input(job.settings)
    model_source = find_model(job.settings, job.run.pinned(), find_pack(job.settings, only_model=True))

    # The model knows its task and its columns. Its tokenizer has the template, the system prompt and the length.
    settings = job.settings = as_trained(job.settings, model_source, TASKS)

    # These imports take seconds, so they come after the checks above.
    from htctune.data.encoder import Encoder
    from htctune.prediction.ledger import precision_so_far
    from htctune.prediction.predicting import label, read_input
    from htctune.worker.predictor import Predictor

    # `begin` fetches the answers so far, and refuses those of another model or another input.
    job.begin(settings.identity() | {"model": model_source.pin, "input": fingerprint(files)})

    # All of the input is read once first, so that a bad row shows before any work is spent.
    encoder = Encoder(model_source, settings, TASKS[settings.task])
    corpus, survey = read_input(job, files, encoder)

    # On any device, it goes on in the precision of the answers so far.
    predictor = Predictor(settings, encoder, begun_in=precision_so_far(job.resume_from))

    # This saves on the clock and on SIGTERM, and writes results/RUN/predictions once every row has its answer.
    label(job, corpus, survey, predictor)


if __name__ == "__main__":
    main()
