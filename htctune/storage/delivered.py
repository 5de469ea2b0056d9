"""Compares what a run's record says that it delivered with what is there."""

from pathlib import Path

from htctune.storage.archive import fingerprint, is_sound
from htctune.storage.migrations import has_unlisted_model
from htctune.storage.record import Record
from htctune.storage.store import CARD, MODEL, PREDICTIONS


def first_missing(record: Record, results: Path) -> Path | None:
    """Finds the first delivered file that is missing, by name alone.

    Of a URL, or of a staging folder that is out of reach, nothing can be told.
    """
    if record.is_delivered_elsewhere and not (record.model_files and Path(record.staging).is_dir()):
        return None
    return next((path for path in _files(record, results).values() if not path.is_file()), None)


def is_intact(record: Record, results: Path) -> bool:
    """Tells whether the run has finished, and every byte of its model or predictions is as it was written."""
    files = _files(record, results)
    if record.state != "finished" or not all(path.is_file() for path in files.values()):
        return False
    if not files:
        return has_unlisted_model(record.format, results / MODEL)
    if record.is_delivered_elsewhere:
        return all(map(is_sound, files.values()))
    if not record.checksums:
        return all(path.stat().st_size == record.model_files[name] for name, path in files.items())
    return all(fingerprint([path]) == record.checksums.get(name) for name, path in files.items())


def _files(record: Record, results: Path) -> dict[str, Path]:
    """Returns the delivered files by name, except the model card, which is there to be edited."""
    folder = results / (PREDICTIONS if record.is_prediction else MODEL)
    if record.is_delivered_elsewhere:
        folder = Path(str(record.delivered_to)).parent
    return {name: folder / name for name in record.model_files if name != CARD}
