"""Finds the parts of a run in all the places that may hold one: results/, staging and the spool.

Every start and every command takes this inventory before it writes or deletes anything.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from htctune.errors import UserError
from htctune.storage.archive import peek
from htctune.storage.migrations import NEW_RUN, Rules, discards_all_earlier_runs, rules_of_begun_run
from htctune.storage.record import RECORD_FILE, Record
from htctune.storage.store import MODEL, PREDICTIONS, START_OVER, Store, run_folder, step_of
from htctune.storage.sweep_membership import SweepMembership


@dataclass
class Checkpoint:
    path: Path
    record: Record | None  # the copy inside it; None if that cannot be read

    @property
    def step(self) -> int:
        return step_of(self.path)


class Inventory:
    def __init__(self, results: Path, *other_folders: Path) -> None:
        self.results = results.absolute()
        self.folders: list[Path] = []
        self._records: dict[Path, Record] = {}  # by folder
        self._checkpoints: list[Checkpoint] = []
        for folder in (results, *other_folders):
            self._read(folder)
        for record in list(self._records.values()):
            if record.staging and record.run == results.name:  # a copy under another name is on its own
                with suppress(OSError):  # where the run was kept before may be out of this machine's reach
                    self._read(run_folder(record.run, record.staging))

        saved = [checkpoint.record for checkpoint in self._checkpoints if checkpoint.record]
        records = [*self._records.values(), *saved]
        self.discarded = discarded_ids(records)
        self.record = current_record(records, {record.id for record in saved})

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that the run can go on from, newest first.

        Any run with the same identity would have made the same.
        """
        own = [checkpoint for checkpoint in self._checkpoints if self._is_own(checkpoint.record)]
        return sorted(own, key=lambda checkpoint: checkpoint.step, reverse=True)

    @property
    def discarded_checkpoints(self) -> list[Checkpoint]:
        """The checkpoints of runs that --start_over has ended. HTCondor may bring back what that has deleted."""
        return [found for found in self._checkpoints if found.record and found.record.id in self.discarded]

    @property
    def delivered(self) -> Path:
        """The folder of the run's model, or of its predictions if it is a run of predict.py."""
        is_prediction = self.record and self.record.is_prediction and not (self.results / MODEL).exists()
        return self.results / (PREDICTIONS if is_prediction else MODEL)

    @property
    def has_model(self) -> bool:
        return any(self.delivered.glob("*"))

    @property
    def has_work(self) -> bool:
        """Tells whether starting from step 0 would lose anything."""
        record = self.record
        return bool(self.checkpoints or (record and (record.checkpoint_step or record.state == "finished")))

    @property
    def pinned(self) -> dict[str, Any]:
        """The settings, model and data that the run is tied to, once it has work to lose."""
        return self.record.identity if self.record and self.has_work else {}

    @property
    def rules(self) -> Rules:
        if self.record and self.has_work:
            return rules_of_begun_run(self.record.rules, self.record.data, self.record.defaults)
        sweep = SweepMembership.read(self.results)
        return rules_of_begun_run(sweep.rules, {}, sweep.defaults) if sweep and sweep.rules else NEW_RUN

    def all_ids(self) -> list[str]:
        records = [*self._records.values(), *(checkpoint.record for checkpoint in self._checkpoints)]
        return sorted(self.discarded | {record.id for record in records if record})

    def refuse_to_lose_work(self, identity: dict[str, Any]) -> None:
        """Raises unless a start with this identity would go on with what is there, or there is nothing."""
        if self.record and self.has_work:
            Store(self._folder_of(self.record)).refuse_changes(self.record, identity)
            self.require_checkpoint(self.checkpoints[0].step if self.checkpoints else 0)
        owner = self._records.get(self.results, self.record)
        if self.has_model and not (owner and (owner.has_identity(identity) or owner.id in self.discarded)):
            raise UserError(
                f"{self.delivered} is the {self.delivered.name} of another run by this name. "
                f"Move it away, choose a new run name, or {START_OVER}."
            )

    def require_checkpoint(self, step: int) -> None:
        """Refuses a run whose checkpoints are gone. `step` is that of the best checkpoint to be had."""
        record = self.record
        if record and record.state == "finished" and self.has_model and step < record.step:
            raise UserError(
                f"The run {record.run} has finished, and results/{record.run}/{self.delivered.name} is safe, but its "
                "checkpoints are gone. There is nothing left to train or to predict. "
                "To score a model on a test file, give that file to `htctune predict`. "
                "To train again, choose a new run name, or add --start_over."
            )
        if record and record.state == "finished" and record.is_delivered_elsewhere and step < record.step:
            raise UserError(
                f"The run {record.run} has finished, and its checkpoints are gone. There is nothing left to train. "
                f"It has delivered {record.delivered_to}, which `tar -xf` turns into a folder."
            )
        if record and record.checkpoint_step and not step:
            progress = "finished" if record.state == "finished" else f"reached step {record.checkpoint_step}"
            folder = run_folder(record.run, record.staging) if record.staging else self._folder_of(record)
            raise UserError(
                f"The run {record.run} had {progress}, but its checkpoints are gone from {folder}. "
                "Put them back, choose a new run name, or add --start_over to begin again."
            )

    def _read(self, folder: Path) -> None:
        store = Store(folder.absolute())
        if store.folder in self.folders:
            return
        self.folders.append(store.folder)
        if record := store.read_record():
            self._records[store.folder] = record
        self._checkpoints += [
            Checkpoint(path, Record.from_json(peek(path, RECORD_FILE))) for path in store.checkpoints()
        ]

    def _is_own(self, saved: Record | None) -> bool:
        if saved is None:
            return True  # so that its damage is reported
        is_alike = self.record is not None and (saved.identity, saved.rules) == (
            self.record.identity,
            self.record.rules,
        )
        return is_alike and saved.id not in self.discarded

    def _folder_of(self, record: Record) -> Path:
        return next((folder for folder, found in self._records.items() if found is record), self.folders[-1])


def current_record(records: Collection[Record], ids_with_checkpoints: Collection[str] = ()) -> Record | None:
    """Picks the newest copy of the record. A run that never saved anything does not hide an earlier one that did."""
    discarded = discarded_ids(records)
    with_work = {*ids_with_checkpoints, *(record.id for record in records if record.checkpoint_step)}
    kept = [record for record in records if record.id not in discarded]
    return max(kept, key=lambda record: (record.id in with_work, record.updated), default=None)


def discarded_ids(records: Collection[Record]) -> set[str]:
    discarded = {run_id for record in records for run_id in record.discarded}
    for record in records:
        if discards_all_earlier_runs(record.format, record.settings):
            discarded |= {other.id for other in records if other.id != record.id and other.updated < record.updated}
    return discarded
