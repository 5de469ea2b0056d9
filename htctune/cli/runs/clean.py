"""Finds what staging, the spool, results/ and .frozen/ hold, and which of it nothing needs any more."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from htctune.cli.pool import condor
from htctune.cli.runs.views import RunView, inventory_of, run_names, view_of
from htctune.cli.spread.shard_plan import ShardPlan
from htctune.cli.study import dag
from htctune.cli.study.study_plan import CODE, Study
from htctune.errors import MachineError, UserError
from htctune.storage.archive import checksums_of, files_in
from htctune.storage.delivered import is_intact
from htctune.storage.inventory import Inventory
from htctune.storage.replacing import REPLACED
from htctune.storage.store import ARCHIVES, MODEL, PREPARED, SHARDS, STUDIES, Store, run_folder, study_folder


@dataclass
class Usage:
    """Files that take up room for one reason."""

    folder: Path
    paths: list[Path]
    why: str
    is_spare: bool = False

    def __post_init__(self) -> None:
        files = [file for path in self.paths for file in (files_in(path).values() if path.is_dir() else [path])]
        self.bytes = sum(file.stat().st_size for file in files if file.exists())

    def free(self) -> None:
        for path in self.paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def find_usage(staging: str | None, name: str | None = None) -> list[Usage]:
    """Finds the files of all runs, or of the run, the sweep or the prediction with that name."""
    try:
        queue, knows_queue = condor.queued_jobs(), True
    except MachineError:
        queue, knows_queue = {}, False
    runs = [view_of(name, queue.get(name), staging) for name in sorted(run_names())]
    studies, plans = Study.all_here(needs_all=True), ShardPlan.all_here(needs_all=True)
    if name:
        named = [study for study in studies if study.name == name]
        plans = [plan for plan in plans if plan.name in (name, *(study.prediction for study in named))]
        shards = {run for plan in plans for run in plan.rows}
        runs = [run for run in runs if name in (run.name, _sweep_of(run)) or run.name in shards]

    found: list[Usage] = []
    for run in runs:
        study = next((study for study in studies if run.name in study.values), None)
        found += _of_run(run, run.name in queue, staging, study, is_named=bool(study and study.name == name))
    staging = staging or os.environ.get("STAGING")
    found += [usage for plan in plans for usage in _of_shards(plan, staging)]
    found += _of_prepared_data([run for run in runs if name in (None, _sweep_of(run))], studies)
    if name:
        return [usage for usage in found if usage.paths]
    found += _of_other_folders({STUDIES, *(run.name for run in runs), *(plan.name for plan in plans)}, staging)
    found += [Usage(path, [path], "kept: it was set aside") for path in sorted(REPLACED.glob("*"))]
    found += _frozen(runs, knows_queue, studies)
    return [usage for usage in found if usage.paths]


def _of_run(run: RunView, is_queued: bool, staging: str | None, study: Study | None, is_named: bool) -> Iterator[Usage]:
    try:
        inventory = inventory_of(run.name, staging)
    except UserError:
        yield Usage(run.folder, [run.folder], "kept: its record is of a newer htctune")
        return
    is_active = is_queued or run.state in ("idle", "running", "held")
    is_done_with = not is_active and _is_delivered(inventory)
    why_spare = (
        "its predictions are home" if inventory.record and inventory.record.is_prediction else "its model is home"
    )
    why_spare = "its model is on staging" if inventory.record and inventory.record.is_delivered_elsewhere else why_spare
    kept = f"{run.name} is {run.state}, and may need it"
    if run.state == "finished" and inventory.record and inventory.record.model_files:
        kept = f"what {run.name} has delivered is not as it was written, and can be made again from this"
    if study and not study.is_finished:  # even a finished run goes back to its checkpoint to be tested
        is_done_with, kept = False, f"the study {study.name} may need it"
    elif study and run.state in ("paused", "failed"):
        is_done_with, why_spare = is_named, f"the study {study.name} has left it behind"
        kept = f"{why_spare}. To free it: htctune clean {study.name}"
    own = {found.path for found in inventory.checkpoints if found.record}
    discarded = {found.path for found in inventory.discarded_checkpoints}

    for folder in filter(Path.is_dir, inventory.folders):
        for archive in sorted(folder.glob(f"{MODEL}-*.tar")):
            is_current = inventory.record and archive.name in inventory.record.model_files
            yield Usage(archive, [archive], f"kept: {'the' if is_current else 'an earlier'} model of {run.name}")
        saved = set(Store(folder).archives(*ARCHIVES))
        if is_active:
            yield Usage(folder, sorted(saved), f"kept: {run.name} is {run.state}")
            continue
        spare = saved & discarded
        if is_done_with:
            spare |= (saved & own) | set(Store(folder).archives(PREPARED))
        if is_done_with and folder != inventory.results and _holds_only(folder, spare, inventory):
            yield Usage(folder, [folder], why_spare, is_spare=True)
            continue
        yield Usage(folder, sorted(spare), why_spare if is_done_with else "--start_over has discarded it", True)
        why = "it is not this run's, or is damaged" if is_done_with else kept
        yield Usage(folder, sorted(saved - spare), f"kept: {why}")
    if not is_active and (scratch := Path("results", f".{run.name}.scratch")).exists() and run.state == "killed":
        yield Usage(scratch, [scratch], "a killed process has left it", is_spare=True)


def _is_delivered(inventory: Inventory) -> bool:
    """Tells whether the model is verified, and of the very run whose checkpoints would go."""
    record = inventory.record
    if not record or record.is_delivered_elsewhere:
        return bool(record and is_intact(record, inventory.results))
    at_home = Store(inventory.results).read_record()
    is_same = at_home and (at_home.identity, at_home.state) == (record.identity, record.state)
    return bool(is_same) and is_intact(record, inventory.results)


def _holds_only(folder: Path, spare: set[Path], inventory: Inventory) -> bool:
    """Tells whether the folder holds only `spare` files, apart from a copy of the record that results/ has too."""
    record = Store(folder).read_record()
    is_same_run = record is None or (inventory.record is not None and record.identity == inventory.record.identity)
    return is_same_run and {path.name for path in folder.iterdir() if path not in spare} <= {"run.json"}


def _of_shards(plan: ShardPlan, staging: str | None) -> Iterator[Usage]:
    """Yields the disk usage of a prediction's shards, which are copies of its input."""
    is_whole = plan.is_whole()
    remembered = [Path("logs", f"{run}.staging") for run in plan.rows]
    stagings = {"", staging or "", *(path.read_text().strip() for path in remembered if path.is_file())}
    for each in sorted(stagings):
        folder = run_folder(plan.name, each) / SHARDS
        found = {run: path for run in plan.rows if (path := plan.shard_file(run, each)).is_file()}
        present = checksums_of(found) if is_whole else {}
        files = [path for run, path in found.items() if not is_whole or plan.inputs.get(run) in (None, present[run])]
        paths = [folder] if files and set(folder.iterdir()) == set(files) else files
        yield Usage(folder, paths, "its predictions are home" if is_whole else "kept: its jobs read it", is_whole)


def _of_prepared_data(runs: list[RunView], studies: list[Study]) -> Iterator[Usage]:
    """Yields the disk usage of the prepared data that a sweep's runs share on staging."""
    busy = {_sweep_of(run) for run in runs if run.state in ("idle", "running", "held")}
    busy |= {study.name for study in studies if dag.is_queued(study)}
    places = {
        (run.membership.sweep, run.record.staging)
        for run in runs
        if run.membership and run.record and run.record.staging
    }
    for sweep, staging in sorted(places):
        archives = sorted(Store(folder := study_folder(sweep, staging)).archives(PREPARED))
        why = f"kept: the jobs of {sweep} read it" if sweep in busy else "a job can prepare this data again"
        yield Usage(folder, archives, why, is_spare=sweep not in busy)


def _sweep_of(run: RunView) -> str | None:
    return run.membership.sweep if run.membership else None


def _of_other_folders(own_names: set[str], staging: str | None) -> list[Usage]:
    folders = sorted(Path(staging, "results").glob("*/")) if staging else []
    why = "kept: it was not submitted from this folder"
    return [Usage(folder, [folder], why) for folder in folders if folder.name not in own_names]


def _frozen(runs: list[RunView], knows_queue: bool, studies: list[Study]) -> Iterator[Usage]:
    has_study = any(map(dag.is_queued, studies))
    without_code = [study for study in studies if not (study.folder / CODE).exists()]
    only_copies = {Path(study.macros.get("script", "")).parent: study for study in without_code}
    is_local_run_alive = any(run.state == "running" and not (run.event and run.event.is_queued) for run in runs)
    may_be_queued = not knows_queue and any(run.event and run.event.is_queued for run in runs)
    in_use = condor.frozen_folders() if knows_queue else set()
    for folder in sorted(Path(".frozen").glob("*/")):
        if folder in in_use or may_be_queued or is_local_run_alive or has_study:
            yield Usage(folder, [folder], "kept: a job may need this code")
        elif folder in only_copies:
            yield Usage(folder, [folder], f"kept: this code has made the study {only_copies[folder].name}")
        else:
            yield Usage(folder, [folder], "no queued job runs this code", is_spare=True)
