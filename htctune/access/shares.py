"""A prediction that is spread over several jobs: which rows each has, and when their results make a whole."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from htctune.access.plan_files import FORMAT, read_each, read_plan, write_plan
from htctune.errors import UserError
from htctune.storage.archive import files_in
from htctune.storage.claim import sync
from htctune.storage.store import PREDICTIONS, Store, run_folder

PLAN_FILE, SHARES = "shares.json", "shares"


@dataclass
class Plan:
    name: str
    identity: dict[str, Any]  # the model, the input, and all settings that shape the result
    rows: dict[str, int]  # of each share, by the name of its run, in the input's order
    kept: list[str]  # the columns that come out again
    used: list[str]  # and those that the task reads
    format: int = FORMAT

    @classmethod
    def read(cls, name: str) -> "Plan | None":
        return read_plan(cls, run_folder(name) / PLAN_FILE, "Move the file away, and predict under a new run= name.")

    @classmethod
    def all_here(cls, needs_all: bool = False) -> list["Plan"]:
        return read_each(cls.read, Path("results").glob(f"*/{PLAN_FILE}"), needs_all)

    def write(self) -> None:
        write_plan(self, run_folder(self.name) / PLAN_FILE)

    @property
    def predictions(self) -> Path:
        return run_folder(self.name) / PREDICTIONS

    def share_file(self, run: str, staging: str) -> Path:
        """A job's input. Only Parquet keeps the types that a Parquet output needs."""
        ending = "parquet" if self.identity["output_format"] == "parquet" else "jsonl"
        return run_folder(self.name, staging) / SHARES / f"{run}.{ending}"

    def result_of(self, run: str) -> Path | None:
        """The share's predictions, if they have come home whole."""
        record, files = Store(run_folder(run)).read_record(), files_in(run_folder(run) / PREDICTIONS)
        sizes = {name: path.stat().st_size for name, path in files.items()}
        if not (record and record.state == "finished" and sizes and record.model_files.items() <= sizes.items()):
            return None
        if (record.identity.get("model"), record.step) != (self.identity["model"], self.rows[run]):
            raise UserError(
                f"{run} was labelled by another model, or from other rows, than the rest of {self.name}. "
                "Give run= a new name, and predict again."
            )
        return files[next(iter(record.model_files))]

    def gather(self) -> bool:
        """Makes results/NAME/predictions once every share is home, so that a part is never taken for the whole."""
        if self.predictions.exists():
            return True
        results = list(filter(None, map(self.result_of, self.rows)))
        if len(results) < len(self.rows):
            return False
        try:
            with tempfile.TemporaryDirectory(prefix=".gathering-", dir=run_folder(self.name)) as drafts:
                (draft := Path(drafts, PREDICTIONS)).mkdir()
                for number, result in enumerate(results, 1):
                    sync(shutil.copyfile(result, draft / f"part-{number:04}{result.suffix}"))
                draft.rename(self.predictions)
        except OSError as error:
            raise UserError(f"Cannot write {self.predictions}: {error.strerror}. Make room, and try again.") from None
        return True
