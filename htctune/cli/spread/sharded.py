"""Turns work on a corpus into one run for each shard, and tells which of them are still to be submitted."""

import json
import re
import tempfile
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from htctune.cli.pool import condor
from htctune.cli.pool.transfers import PLACES
from htctune.cli.runs.views import inventory_of, queue_if_reachable
from htctune.cli.spread.shard_plan import ShardPlan
from htctune.cli.submit.recall import remember
from htctune.cli.submit.request import Request, parse_request
from htctune.errors import UserError
from htctune.log import printable, size
from htctune.pools import LARGE_FILE_BYTES
from htctune.settings.flags import run_name
from htctune.storage.archive import checksums_of, fingerprint
from htctune.storage.replacing import Replacer
from htctune.storage.store import Store, changes_between, run_folder

UNNAMED = "unnamed-prediction"


def request_to_spread(script: Path, words: list[str]) -> Request:
    if words and not words[0].startswith("-") and "=" not in words[0]:
        raise UserError(f"Expected one PATTERN, but found {words[0]} too. Put the pattern in quotes: 'corpus/*.csv'")
    request = parse_request([f"run={UNNAMED}", f"script={script}", *words])
    if "model_to" in request.macros:
        raise UserError("model_to= is for models. Predictions come home, where they are put together.")
    return request


class Sharded(ABC):
    def __init__(self, request: Request, files: list[Path], identity: dict[str, Any], stem: str) -> None:
        """Names the work after all that shapes its result, so that the same command finds the same runs."""
        if request.run == UNNAMED:
            checksum = xxhash.xxh32_hexdigest(json.dumps(identity, sort_keys=True).encode())[:6]
            request.run = f"{stem}-{checksum}"
        request.macros["sends_data"] = "false"
        self.request, self.files, self.identity = request, files, identity
        self.starts_over = request.is_on("start_over")
        self.plan = ShardPlan.read(request.run)
        changes = changes_between(self.plan.identity, identity) if self.plan else ""
        if self.plan and changes and not self._has_begun(self.plan):
            self.plan = None
        elif changes:
            raise UserError(
                f"{request.run} was begun with another model, input or settings:\n{changes}\nGive run= a new name."
            )
        if self.plan and self.starts_over and any(map(self.plan.result_of, self.plan.rows)):
            raise UserError(f"Shards of {request.run} have finished, and stay. To start over, give run= a new name.")

    @abstractmethod
    def new_plan(self, jobs: int) -> ShardPlan:
        """Reads and checks all of the input."""

    @abstractmethod
    def write_shards(self, plan: ShardPlan, paths: dict[str, Path]) -> None:
        """Writes the shards that `paths` names, by their run."""

    @abstractmethod
    def request_with(self, plan: ShardPlan, values: dict[str, Any]) -> Request:
        """Returns the request of one shard, which has these values of its own."""

    def requests(self, jobs: int, busy: set[str], look_only: bool) -> list[Request]:
        """Returns a request for each shard that is neither home nor `busy`, and writes the missing shards."""
        if Store(run_folder(self.request.run)).read_record():
            raise UserError(f"{self.request.run} is a run of its own. Give run= a new name.")
        is_new = not self.plan
        self.plan = plan = self.plan or self.new_plan(jobs)
        if not look_only:
            # A new plan knows its shards' checksums, by which it tells its own runs, only once it has cut them all.
            self._cut(plan, list(plan.rows) if is_new else self._unfinished(plan, busy), is_new)
        return [self._request_for(run, plan) for run in self._unfinished(plan, busy)]

    def describe(self, waiting: int) -> str:
        rows = self.plan.rows if self.plan else {}
        return (
            f"{sum(rows.values()):,} rows in {len(rows)} shard(s), of which {len(rows) - waiting} are finished or in "
            f"the queue. Once all have finished, `htctune status` puts them in results/{self.request.run}/predictions."
        )

    def named_shards(self, rows: list[int]) -> dict[str, int]:
        digits = len(str(len(rows)))
        return {run_name([f"{self.request.run}-{n:0{digits}}of{len(rows)}"]): each for n, each in enumerate(rows, 1)}

    def _has_begun(self, plan: ShardPlan) -> bool:
        found = (inventory_of(run, self.request.staging) for run in plan.rows)
        has_work = plan.predictions.exists() or any(each.has_work or each.has_model for each in found)
        return has_work or not queue_if_reachable().keys().isdisjoint(plan.rows)

    def _unfinished(self, plan: ShardPlan, busy: set[str]) -> list[str]:
        return [run for run in plan.rows if run not in busy and not plan.result_of(run)]

    def _cut(self, plan: ShardPlan, runs: list[str], is_new: bool) -> None:
        """Writes these shards' files where needed. Nothing changes unless their runs agree with the plan."""
        paths = {run: plan.shard_file(run, self.request.staging) for run in runs}
        present = checksums_of({run: path for run, path in paths.items() if path.is_file()})
        if not is_new:
            plan.inputs = present | plan.inputs  # the first format has noted none
        wanted = [run for run in runs if run not in present or present[run] != plan.inputs.get(run)]
        folder = plan.shard_file("", self.request.staging).parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".cutting-", dir=folder) as scratch:
                drafts = {run: Path(scratch, paths[run].name) for run in wanted}
                if drafts:
                    self.write_shards(plan, drafts)
                    if fingerprint(self.files) != self.identity["input"]:
                        raise UserError("The input has changed while it was being read. Give the command again.")
                plan.inputs |= checksums_of(drafts)
                for run in runs:
                    inventory = inventory_of(run, self.request.staging)
                    if inventory.record and inventory.has_work and not (self.starts_over and not inventory.has_model):
                        plan.refuse_a_stranger(run, inventory.record)
                replacer = Replacer(run_folder(plan.name))
                for stale in [plan.predictions] if is_new else map(paths.__getitem__, drafts):
                    replacer.make_room(stale)
                for run, draft in drafts.items():
                    draft.replace(paths[run])
        except OSError as error:
            raise UserError(f"Cannot write {folder}: {error.strerror}. Make room, and try again.") from None
        plan.write()
        remember(self.request)
        self._refuse_large(list(paths.values()))

    def _request_for(self, run: str, plan: ShardPlan) -> Request:
        whole = self.request
        values = {"input_file": str(plan.shard_file(run, whole.staging))}
        inventory = inventory_of(run, whole.staging)
        if inventory.has_work and not inventory.checkpoints:  # its result is lost, and it cannot deliver again
            values["start_over"] = "true"
        sent = [] if whole.staging else [str(plan.shard_file(condor.EACH_RUN, ""))]
        macros = whole.macros | {"inputs": ",".join(whole.inputs + sent)}
        return replace(self.request_with(plan, values), run=run, macros=macros)

    def _refuse_large(self, shards: list[Path]) -> None:
        largest = max((path.stat().st_size for path in shards), default=0)
        if largest > LARGE_FILE_BYTES and self.request.pool in PLACES and not self.request.staging:
            raise UserError(
                f"A shard has {size(largest)}, and files over 1 GB must not travel from the access point. "
                f"Give staging=, or delete results/{self.request.run} and give more --jobs."
            )


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "-", text).lstrip("._-")


def show_input(description: str, remarks: list[str]) -> None:
    for line in [f"Input: {description}.", *(f"Warning: {remark}" for remark in remarks)]:
        print(printable(line))
