"""Finds the files that predict.py or `job.map` is to read, and refuses a run that would harm what is there."""

from pathlib import Path

from htctune.data.sources import find_files
from htctune.errors import UserError
from htctune.settings.mapping import MapSettings
from htctune.settings.prediction import PredictionSettings
from htctune.storage.store import PREDICTIONS, run_folder


def find_input(settings: PredictionSettings | MapSettings, is_one_job: bool = True) -> list[Path]:
    files, results = find_files(settings.input_file, "input_file"), run_folder(settings.run)
    model = [Path(settings.model_name_or_path)] if isinstance(settings, PredictionSettings) else []
    for path in [*model, *files]:
        if path.resolve().is_relative_to(results.resolve()):
            raise UserError(f"{path} belongs to the run {settings.run}. Give the prediction a run name of its own.")
    # HTCondor never deletes a file at home, so each row would be there twice.
    others = [path for path in (results / PREDICTIONS).glob("*") if path.name != settings.output_name()]
    if others and is_one_job and not settings.start_over:
        raise UserError(f"{others[0]} would lie beside the new {settings.output_name()}. Move it away first.")
    return files
