"""A prediction that is spread over several jobs: which rows each has, and when their results make a whole."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from htctune.cli.lock import alone
from htctune.cli.plan_files import FORMAT, read_each, read_plan, write_plan
from htctune.cli.spread.parts import copy_alike
from htctune.cli.spread.shard_scores import scores_of
from htctune.errors import UserError
from htctune.settings.mapping import OF_THE_FILES
from htctune.settings.prediction import FIELDS, LABEL_COLUMNS
from htctune.storage.archive import checksums_of, fingerprint
from htctune.storage.delivered import is_intact
from htctune.storage.record import Record
from htctune.storage.replacing import Replacer
from htctune.storage.store import PREDICTIONS, SHARDS, Store, changes_between, run_folder

PLAN_FILE = "shares.json"
# What a shard need not have in common with the whole: it gets its own, or they have no say in a prediction.
NOT_COMPARED = (*OF_THE_FILES, *LABEL_COLUMNS, "answer_pattern", "model_revision")


@dataclass
class ShardPlan:
    name: str
    identity: dict[str, Any]  # the model, the input, and all settings that shape the result
    rows: dict[str, int]  # of each shard, by the name of its run, in the input's order
    kept: list[str]  # the columns that come out again
    used: list[str]  # and those that the task reads
    format: int = FORMAT
    # Checksums, which the first format lacks.
    inputs: dict[str, str] = field(default_factory=dict)  # of each shard's file, by its run
    parts: dict[str, str] = field(default_factory=dict)  # of each file that was gathered, by its name
    # For one score over all shards.
    labelled: int = 0  # rows
    classes: list[str] = field(default_factory=list)  # the model's
    test: dict[str, Any] = field(default_factory=dict)  # as in a run's record
    # For a user's function.
    ending: str = ""  # of the shards' files
    code: str = ""  # the checksum of the script that was last submitted

    @classmethod
    def read(cls, name: str) -> "ShardPlan | None":
        return read_plan(cls, run_folder(name) / PLAN_FILE, "Move the file away, and predict under a new run= name.")

    @classmethod
    def all_here(cls, needs_all: bool = False) -> list["ShardPlan"]:
        return read_each(cls.read, Path("results").glob(f"*/{PLAN_FILE}"), needs_all)

    def write(self) -> None:
        write_plan(self, run_folder(self.name) / PLAN_FILE)

    @property
    def predictions(self) -> Path:
        return run_folder(self.name) / PREDICTIONS

    def shard_file(self, run: str, staging: str) -> Path:
        """Returns the path of a job's input.

        For a model, it is Parquet if the output is, since no other format keeps the types.
        """
        ending = self.ending or ("parquet" if self.identity["output_format"] == "parquet" else "jsonl")
        return run_folder(self.name, staging) / SHARDS / f"{run}.{ending}"

    def refuse_a_stranger(self, run: str, record: Record) -> None:
        """Refuses a run that has a shard's name, but is left from another prediction by this name."""
        wanted = self.identity | {"input": self.inputs.get(run), "rows": self.rows[run]}
        wanted["keep_columns"] = self.kept or self.identity["keep_columns"]
        found = record.identity | {name: record.settings.get(name) for name in ("keep_columns", "output_format")}
        found["rows"] = record.max_steps or self.rows[run]
        names = {*FIELDS, "model", "flags", "rows", *["input"] * (run in self.inputs)} - set(NOT_COMPARED)
        if changes := changes_between(
            *({name: each[name] for name in names & each.keys()} for each in (found, wanted))
        ):
            raise UserError(
                f"{run} was made from another model, other rows or other settings than {self.name} asks for:\n"
                f"{changes}\nGive run= a new name, and predict again."
            )

    def result_of(self, run: str) -> Path | None:
        """Returns the file of the shard's predictions, if it has come home and is as its job wrote it."""
        record = Store(run_folder(run)).read_record()
        if not (record and record.model_files and is_intact(record, run_folder(run))):
            return None
        self.refuse_a_stranger(run, record)
        return run_folder(run) / PREDICTIONS / next(iter(record.model_files))

    def is_whole(self) -> bool:
        if not (self.parts or self.inputs):  # it was gathered in the first format, if at all
            return len(list(self.predictions.glob("part-*"))) == len(self.rows)
        return bool(self.parts) and not any(self.wrong_parts())

    def wrong_parts(self) -> Iterator[Path]:
        """Yields the gathered files that are missing or changed."""
        for name, checksum in self.parts.items():
            path = self.predictions / name
            if not path.is_file() or _checksum(path.absolute(), path.stat().st_ctime_ns) != checksum:
                yield path

    def gather(self, mends: bool = False) -> bool:
        """Makes results/NAME/predictions once every shard is home, so that a part is never taken for the whole.

        Only if it `mends` does it touch a folder that the user has changed since.
        """
        if self.is_whole():
            return True
        if not mends and self.predictions.exists() and (wrong := next(self.wrong_parts(), None)):
            fate = "changed" if wrong.exists() else "missing"
            raise UserError(
                f"{self.name} is no longer as it was predicted: {wrong} is {fate}. "
                f"To have it back: htctune submit {self.name}. A file of yours then moves to results/.replaced."
            )
        if not all((run_folder(run) / PREDICTIONS).is_dir() for run in self.rows):  # which is quicker than verifying
            return False
        try:
            with alone():
                stored = ShardPlan.read(self.name)  # another command may have come first
                results = list(filter(None, map(self.result_of, self.rows)))
                if not stored or stored.identity != self.identity or len(results) < len(self.rows):
                    return False
                self._put_together(results)
        except OSError as error:
            raise UserError(f"Cannot write {self.predictions}: {error.strerror}. Make room, and try again.") from None
        return True

    def _put_together(self, results: list[Path]) -> None:
        parts = {f"part-{number:04}{result.suffix}": result for number, result in enumerate(results, 1)}
        with tempfile.TemporaryDirectory(prefix=".gathering-", dir=run_folder(self.name)) as drafts:
            (draft := Path(drafts, PREDICTIONS)).mkdir()
            copy_alike(dict(zip(self.rows, results, strict=True)), [draft / name for name in parts])
            self.parts = checksums_of({name: draft / name for name in parts})
            if self.labelled and len(parts) > 1:
                self.test |= scores_of(list(self.rows), self.identity, self.classes, self.labelled)
            self.write()
            if not self.predictions.exists():
                draft.rename(self.predictions)
                return
            replacer = Replacer(run_folder(self.name))
            for path in sorted(self.predictions.glob("part-[0-9][0-9][0-9][0-9].*")):
                replacer.make_room(path, self.parts.get(path.name))
            for name in parts:
                (draft / name).replace(self.predictions / name)


@cache
def _checksum(path: Path, changed_at: int) -> str:
    """Returns the file's checksum. It is cached, since `status --watch` asks again and again."""
    return fingerprint([path])
