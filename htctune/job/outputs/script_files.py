"""Brings the files that a script has written to results/RUN, since HTCondor brings only that folder home."""

import gc
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from htctune.job.machine import slot
from htctune.job.run import Run
from htctune.log import log
from htctune.pools import LARGE_FILE_BYTES
from htctune.settings import Settings
from htctune.storage.archive import checksums_of
from htctune.storage.record import RECORD_FILE
from htctune.storage.store import (
    BASELINE_PREDICTIONS,
    MODEL,
    PREDICTIONS,
    TEST_PREDICTIONS,
    VALIDATION_PREDICTIONS,
    is_bookkeeping,
    study_folder,
)
from htctune.storage.sweep_membership import MEMBERSHIP_FILE

# What Python, HTCondor and the libraries leave in a slot, which is also their folder for temporary files.
NO_RESULTS = (".*", "__pycache__")
NO_RESULTS_IN_A_SLOT = (
    "_condor_*",
    "docker_stderror",
    "tmp",
    "tmp????????",
    "var",
    "pymp-*",
    "torchinductor_*",
    "wandb*",
)
OUTPUT = "output"  # inside results/RUN: for a script's files that have the name of one of the kit's
MAX_NAMES = 10  # in the warning


def collect(run: Run, folders: list[Path], since: float, has_begun: bool) -> None:
    """Copies the files of the `folders` that are new `since` that time, and names the other new files of a slot."""
    found: dict[Path, str] = {}  # each with its name in results/RUN
    for folder in sorted(set(folders)):  # of two that hold a file, the inner one names it
        found |= {path: path.relative_to(folder).as_posix() for path in _new_files(folder, since, run)}
    others = [path for path in _new_files(run.home, since, run) if path not in found] if slot.is_sandbox() else []
    if found or others:
        _flush_open_files()
    # A script that has never begun a run has no other result than its files.
    if not has_begun and sum(path.stat().st_size for path in others) <= LARGE_FILE_BYTES:
        found, others = found | {path: path.relative_to(run.home).as_posix() for path in others}, []

    copies_of_model = _copies_of_model(list(found), run.record.checksums) if has_begun else set()
    delivered = [MODEL, *[PREDICTIONS, TEST_PREDICTIONS, BASELINE_PREDICTIONS] * bool(has_begun and run.record.test)]
    delivered += [VALIDATION_PREDICTIONS] * isinstance(run.settings, Settings)
    for path, name in found.items():
        if path not in copies_of_model:
            is_taken = is_bookkeeping(run.results, name) or Path(name).parts[0] in delivered
            with run.replacer.writing(run.results / OUTPUT / name if is_taken else run.results / name) as draft:
                shutil.copyfile(path, draft)
    if count := len(found) - len(copies_of_model):
        log.info(f"Copied {count} file(s) that the script has written to results/{run.results.name}.")
    if has_begun:
        others = sorted(set(others) - _copies_of_model(others, run.record.checksums))
    if others:
        names = ", ".join(str(path.relative_to(run.home)) for path in others[:MAX_NAMES])
        names += ", ..." * (len(others) > MAX_NAMES)
        log.warning(
            f"{len(others)} new file(s) stay in the slot, and go with it: {names}. "
            "To keep a file, write it to job.results, or to a Trainer's output_dir."
        )


def _new_files(folder: Path, since: float, run: Run) -> Iterator[Path]:
    """Yields the files that the script has written in the folder.

    An output_dir is often `results` or `.`, where other runs have their files too.
    """
    is_on_staging = bool(run.staging) and folder.is_relative_to(Path(run.staging).resolve())
    if folder.is_relative_to(run.results) or (is_on_staging and not folder.is_relative_to(run.home)):
        return  # it is safe where it is
    for parent, subfolders, names in os.walk(folder):
        ignored = NO_RESULTS + NO_RESULTS_IN_A_SLOT * (Path(parent) == run.home)
        subfolders[:] = sorted(name for name in subfolders if not _is_the_kits(Path(parent, name), run, ignored))
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_file() and path.stat().st_ctime >= since and not _is_the_kits(path, run, ignored):
                yield path


def _is_the_kits(path: Path, run: Run, ignored: tuple[str, ...]) -> bool:
    own = (run.results, run.home / study_folder(""), *[run.home / "logs"] * (not slot.is_sandbox()))
    is_a_run = path.parent.name == "results" and any((path / name).is_file() for name in (RECORD_FILE, MEMBERSHIP_FILE))
    return path in own or is_a_run or any(fnmatch(path.name, pattern) for pattern in ignored)


def _copies_of_model(paths: list[Path], delivered: dict[str, str]) -> set[Path]:
    """Finds the model's files that `trainer.save_model()` has written again.

    A folder with other weights is another model, and stays whole.
    """
    candidates = {str(path): path for path in paths if path.name in delivered}
    same = {Path(name) for name, checksum in checksums_of(candidates).items() if delivered[Path(name).name] == checksum}
    folders = {path.parent for path in same if path.suffix == ".safetensors"}
    return {path for path in paths if path.parent in folders and (path in same or path.name == "training_args.bin")}


def _flush_open_files() -> None:
    """Flushes the files that the script has left open. Python would close them only after they were copied."""
    for file in (each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter)):
        with suppress(OSError, ValueError, RuntimeError):
            file.flush()
