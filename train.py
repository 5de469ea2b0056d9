"""Fine-tunes a Hugging Face model, and resumes exactly where an eviction stopped it.

    ./run.sh my-run --train_file data/sample.csv --num_train_epochs 5
    ./run.sh my-run --config recipes/chat.yaml

This file travels with each job, so change it freely: the image needs no rebuild.
"""

import os

import htctune
from htctune.flags import read_settings
from htctune.settings import Settings
from htctune.sources import find_data, find_model, find_pack


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # such as "the new head is untrained"

    # From here on, a signal or an error ends the process with the exit code that train.sub expects.
    job = htctune.start(read_settings)
    settings: Settings = job.settings

    # A run stays with the model revision and the data that it began on. If this name has checkpoints
    # from other settings, `begin` refuses; otherwise it fetches the newest sound one.
    pack = find_pack(settings)
    data_source = find_data(settings, job.run.pinned(), pack)
    model_source = find_model(settings, job.run.pinned(), pack)

    # These imports take seconds, so they come after the checks above.
    from transformers import EarlyStoppingCallback, TrainerCallback

    from htctune.data.prepare import load_data, prepare
    from htctune.data.tokens import Encoder
    from htctune.worker.arguments import training_arguments
    from htctune.worker.hardware import detect_hardware
    from htctune.worker.model import export_model, load_model
    from htctune.worker.trainer import TokenBudgetTrainer

    hardware = detect_hardware(settings.trainer)
    job.begin(settings.identity() | data_source.pins | {"model": model_source.pin})

    # The data: read, checked and tokenized into files on disk. If that is slow, it is done once per run.
    encoder = Encoder(model_source, settings)
    tokenizer = encoder.tokenizer
    prepared = job.once(lambda folder: prepare(settings, data_source, encoder, folder))
    data = load_data(prepared, settings, encoder)
    job.note(data=data.summary)

    # The model, with a head for the data's labels and, with --lora_rank, an adapter.
    args = training_arguments(settings, hardware, has_validation=data.validation is not None)
    model = load_model(model_source, settings, data.labels, tokenizer, hardware)

    # Add your own callbacks here. The loss and the metrics are in htctune/worker/tasks.py.
    callbacks: list[TrainerCallback] = []
    if settings.early_stopping_patience:
        callbacks.append(EarlyStoppingCallback(settings.early_stopping_patience))

    trainer = TokenBudgetTrainer(
        model=model,
        args=args,
        train_dataset=data.train,
        eval_dataset=data.validation,
        processing_class=tokenizer,
        callbacks=callbacks,
        task=settings.task,
        token_budget=settings.token_budget,
    )

    # In place of trainer.train(): this resumes, saves on the clock and on SIGTERM, and writes results/RUN.
    job.train(
        trainer,
        export=lambda folder: export_model(folder, model, model_source, settings, data.labels, tokenizer),
    )


if __name__ == "__main__":
    main()
