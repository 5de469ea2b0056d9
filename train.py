"""Fine-tunes a Hugging Face model, and resumes exactly where an eviction stopped it.

    ./run.sh my-run --train_file data/sample.csv --num_train_epochs 5
    ./run.sh my-run --config recipes/chat.yaml

This file travels with each job, so change it freely: the image needs no rebuild.
"""

import htctune


def main() -> None:
    # This reads the flags. From here on, a signal or an error ends the job with the exit code that train.sub expects.
    job = htctune.start(htctune.Settings)
    task = htctune.task_of(job)

    # `base` is the pretrained model. The `pins` are checksums or revisions, which identify it and the data.
    base, files = htctune.find_model_and_data(job)

    # This fetches the run's newest checkpoint, and refuses one that was made with other settings, model or data.
    job.begin(job.settings.identity() | base.pins | files.pins)

    data = htctune.load_data(job, files, base, task)
    args = htctune.training_arguments(base, task, data)
    model = htctune.load_model(base, task, data, args)

    # This is a Trainer, and takes a loss, metrics or callbacks of your own: see docs/changing.md.
    trainer = htctune.TokenBudgetTrainer(
        model=model,
        args=args,
        train_dataset=data.train,
        eval_dataset=data.validation,
        processing_class=data.tokenizer,
        task=task,
    )

    # In place of trainer.train(): this resumes, saves on the clock and on SIGTERM, and writes results/RUN.
    job.train(trainer, export=htctune.exporter(trainer, base, data), test=data.test)


if __name__ == "__main__":
    main()
