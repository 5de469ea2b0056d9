"""Where a run's checkpoints live: on staging, or else in results/RUN, which HTCondor spools."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from htctune.errors import UserError
from htctune.log import log
from htctune.storage.archive import Damaged, Writer, extract_archive, files_in, is_ours, peek, write_archive
from htctune.storage.claim import Claim
from htctune.storage.record import METRICS_FILE, RECORD_FILE, Record
from htctune.storage.replacing import REPLACED, Replacer
from htctune.storage.sweep_membership import MEMBERSHIP_FILE

WEIGHT_SHARDS, OPTIMIZER_SHARDS = "weight-shards", "optimizer-shards"  # folders in a checkpoint of --fsdp
MAX_CHECKPOINTS = 3  # two, and one that is being written
MAX_ITEMS = 8  # two checkpoints, a damaged one, run.json, prepared data, a writer's folder and two drafts
START_OVER = "add --start_over to discard its checkpoints and begin again"
LOGS = "logs"  # inside a run's folder: a copy of each start's log
STUDIES = "studies"  # inside results/: what belongs to a whole sweep
MODEL, PREDICTIONS = "model", "predictions"  # inside a run's folder: what it delivers is one of these
TEST_PREDICTIONS, VALIDATION_PREDICTIONS = "test_predictions.csv", "validation_predictions.csv"
BASELINE_PREDICTIONS = "baseline_predictions.csv"  # for the test rows
SHARDS = "shares"  # the folder with a prediction's input, cut into shards
TO_SCORE = "rows_to_score.jsonl"  # in the folder of a shard of a prediction
CARD = "README.md"  # inside a model's folder

# The names of the archives in a run's folder, as regular expressions.
CHECKPOINT = r"checkpoint-\d+\.tar"
DAMAGED = r"checkpoint-\d+\.damaged"
OF_ANOTHER_RUN = rf"other-\d+-{CHECKPOINT}"
PREPARED = r"prepared-\w+\.tar"
TEST_PROGRESS = r"test-\w+\.tar"
ARCHIVES = (CHECKPOINT, DAMAGED, OF_ANOTHER_RUN, PREPARED, TEST_PROGRESS)


def run_folder(run: str, staging: str | Path | None = None) -> Path:
    return Path(staging or "", "results", run)


def study_folder(name: str, staging: str | Path | None = None) -> Path:
    return run_folder(STUDIES, staging) / name


def earlier_log(run: str) -> Path:
    """Returns the file with the output of a run's earlier jobs, and of its starts outside a pool."""
    return Path("logs", f"{run}.earlier")


def is_bookkeeping(folder: Path, name: str) -> bool:
    """Tells whether a file of a run's folder is one that the kit keeps for itself, and not a result or the user's."""
    if re.fullmatch("|".join(ARCHIVES), name):
        return is_ours(folder / name)
    is_log = re.fullmatch(rf"{LOGS}/\d+-\d+-\d+\.txt", name)
    return name in (RECORD_FILE, METRICS_FILE, MEMBERSHIP_FILE) or name.startswith(".") or bool(is_log)


def changes_between(before: dict[str, Any], now: dict[str, Any]) -> str:
    """Describes each value that differs, one to a line."""
    return "\n".join(
        f"  {name}: was {before.get(name, 'the default')}, is now {now.get(name, 'the default')}"
        for name in sorted(before | now)
        if before.get(name) != now.get(name)
    )


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("checkpoint-"))


@dataclass
class Store:
    folder: Path

    def archives(self, *kinds: str) -> list[Path]:
        """Lists the archives of these kinds that the kit wrote. A user's file may have such a name too."""
        return [path for path in self.folder.glob("*") if re.fullmatch("|".join(kinds), path.name) and is_ours(path)]

    def checkpoints(self) -> list[Path]:
        """Lists the checkpoints, newest first."""
        return sorted(self.archives(CHECKPOINT), key=step_of, reverse=True)

    def read_record(self) -> Record | None:
        """Reads the run's record. Each checkpoint holds a copy, which serves when run.json is lost."""
        path = self.folder / RECORD_FILE
        if path.is_file() and (record := Record.from_json(path.read_bytes())):
            return record
        copies = (Record.from_json(peek(archive, RECORD_FILE)) for archive in self.checkpoints())
        return next(filter(None, copies), None)

    def refuse_changes(self, record: Record, identity: dict[str, Any]) -> None:
        if changes := changes_between(record.defaults | record.identity, record.defaults | identity):
            raise UserError(
                f"The run {record.run} in {self.folder} was started with other settings or data:\n{changes}\n"
                f"Choose a new run name, or undo the change to continue this run, or {START_OVER}."
            )

    def publish(self, claim: Claim, source: Path, step: int, in_memory: dict[str, Writer] | None = None) -> Path:
        """Archives the folder, and what is still in memory, as a checkpoint. Older ones go only once it is whole."""
        archive = self.folder / f"checkpoint-{step}.tar"
        if not is_ours(archive):
            Replacer(self.folder, self.folder.with_name(REPLACED.name)).make_room(archive)
        with claim.replacing(archive) as file:
            write_archive(files_in(source) | (in_memory or {}), file)
        self.prune(claim, keep=2)
        return archive

    def prune(self, claim: Claim, keep: int) -> None:
        for old in self.checkpoints()[keep:]:
            claim.remove(old)

    def restore(self, claim: Claim, run_id: str, target: Path, equal_ids: Collection[str] = ()) -> int:
        """Extracts the run's newest sound checkpoint, and returns its step. 0 means that there was none."""
        self.set_others_aside(claim, {run_id, *equal_ids})
        damaged, step = [], 0
        for archive in self.checkpoints():
            try:
                extract_archive(archive, target)
            except Damaged as cause:
                log.warning(f"Skipping {archive}: {cause}.")
                damaged.append(archive)
            else:
                step = step_of(archive)
                break
        for path in self.folder.glob("checkpoint-*.tar"):
            if re.fullmatch(CHECKPOINT, path.name) and step_of(path) > step and not is_ours(path):
                log.warning(f"Skipping {path}: it is no archive of htctune's, and stays as it is.")
        if damaged and not step:
            raise UserError(
                f"No sound checkpoint is left in {self.folder}: {', '.join(path.name for path in damaged)} "
                f"failed verification. Nothing was deleted. Put back a good copy, or {START_OVER}."
            )
        for archive in damaged:
            self._set_aside(claim, archive)
        self.prune(claim, keep=2)  # a kill may have come between publishing and pruning
        return step

    def set_others_aside(self, claim: Claim, own_ids: Collection[str]) -> None:
        """Renames the checkpoints of other runs, which are not ours to resume from, to overwrite or to prune."""
        for archive in self.checkpoints():
            record = Record.from_json(peek(archive, RECORD_FILE))
            if record and record.id not in own_ids:
                kept = archive.with_name(f"other-{int(record.updated)}-{archive.name}")
                log.warning(f"{archive} is of a run with other settings or data. It is kept as {kept.name}.")
                self._rename(claim, archive, kept)

    def clear(self, claim: Claim, *kinds: str) -> None:
        for path in self.archives(*kinds):
            claim.remove(path)

    def _set_aside(self, claim: Claim, archive: Path) -> None:
        """Keeps one damaged archive for inspection, under a name that no resume or pruning looks at."""
        self.clear(claim, DAMAGED)
        self._rename(claim, archive, archive.with_suffix(".damaged"))

    def _rename(self, claim: Claim, path: Path, target: Path) -> None:
        path.replace(claim.private(self.folder) / path.name).replace(target)
