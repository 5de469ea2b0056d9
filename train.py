"""Fine-tunes a Hugging Face model, and resumes exactly where an eviction stopped it.

    ./run.sh my-run --train_file data/sample.csv --num_train_epochs 5
    ./run.sh my-run --config recipes/chat.yaml

This file travels with each job, so change it freely: the image needs no rebuild.
"""

import os

import htctune
from htctune.data.sources import find_data, find_model, find_pack
from htctune.settings import Settings
from htctune.tasks import TASKS, read_settings


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # such as "the new head is untrained"

    # From here on, a signal or an error ends the process with the exit code that train.sub expects.
    job = htctune.start(read_settings)
    settings: Settings = job.settings
    task = TASKS[settings.task]

    # A run stays with the model revision and the data that it began on.
    pack = find_pack(settings)
    data_source = find_data(settings, job.run.pinned(), pack)
    model_source = find_model(settings, job.run.pinned(), pack)

    # These imports take seconds, so they come after the checks above.
    from transformers import EarlyStoppingCallback

    from htctune.data.encoder import Encoder
    from htctune.data.prepare import load_data, prepare
    from htctune.prediction.testing import read_test
    from htctune.worker.export import export_model
    from htctune.worker.loading import load_model
    from htctune.worker.precision import detect_hardware
    from htctune.worker.token_budget import TokenBudgetTrainer
    from htctune.worker.training_arguments import training_arguments

    # `begin` fetches the run's newest sound checkpoint, and refuses one that was made with other settings.
    hardware = detect_hardware(settings.trainer, model_source)
    job.begin(settings.identity() | data_source.pins | {"model": model_source.pin})

    # The data: read, checked and tokenized into files on disk. If that is slow, later starts and a sweep reuse it.
    encoder = Encoder(model_source, settings, task)
    tokenizer = encoder.tokenizer
    prepared = job.once(lambda folder: prepare(settings, data_source, encoder, folder), settings.of_training())
    data = load_data(prepared, settings, encoder)
    job.note(data=data.summary)
    test = read_test(settings, data_source, encoder, data)  # with --test_file, to score the delivered model on

    # The model, with a head for the data's labels and, with --lora_rank, an adapter.
    args = training_arguments(settings, hardware, has_validation=data.validation is not None, task=task)
    model = load_model(model_source, settings, data.labels, tokenizer, hardware, task)

    # This is a Trainer, and takes a loss, metrics or callbacks of your own: see docs/changing.md.
    trainer = TokenBudgetTrainer(
        model=model,
        args=args,
        train_dataset=data.train,
        eval_dataset=data.validation,
        processing_class=tokenizer,
        task=task,
        token_budget=settings.token_budget,
    )
    if settings.early_stopping_patience:
        trainer.add_callback(EarlyStoppingCallback(settings.early_stopping_patience))

    # In place of trainer.train(): this resumes, saves on the clock and on SIGTERM, and writes results/RUN.
    what_to_save = (model, model_source, settings, data.labels, tokenizer, task, data.train)
    job.train(trainer, export=lambda folder: export_model(folder, *what_to_save), test=test)


if __name__ == "__main__":
    main()
