"""Labels a corpus with a fine-tuned model, and resumes exactly where an eviction stopped it.

    HTCTUNE_SCRIPT=predict.py ./run.sh labels --model_name_or_path results/my-run/model --input_file 'data/corpus/*.csv'
    htctune predict my-run 'corpus/*.csv' --jobs 10

This file travels with each job, so change it freely: the image needs no rebuild.
It shares its loop with `job.map`, which does the same for any function: see docs/own-function.md.
"""

import htctune


def main() -> None:
    # This reads the flags. From here on, a signal or an error ends the job with the exit code that train.sub expects.
    job = htctune.start(htctune.PredictionSettings)

    # The model knows its task, its columns and its chat template.
    model, files = htctune.find_model_and_input(job)
    task = htctune.task_of(job)

    # `begin` fetches the predictions so far. It refuses those of another model or another input.
    job.begin(job.settings.identity() | model.pins | files.pins)

    rows = htctune.read_input(job, files, model, task)
    predictor = htctune.load_predictor(job, rows)

    # This saves on the clock and on SIGTERM, and writes results/RUN/predictions once every row is done.
    htctune.write_predictions(job, rows, predictor)


if __name__ == "__main__":
    main()
