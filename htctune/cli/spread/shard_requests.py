"""Turns `htctune predict MODEL_RUN PATTERN` into one run of predict.py for each shard of the input."""

import json
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import xxhash

from htctune.cli.places import kit_file
from htctune.cli.pool import condor
from htctune.cli.pool.transfers import PLACES
from htctune.cli.runs.views import inventory_of
from htctune.cli.spread.shard_plan import OF_THE_FILES, ShardPlan
from htctune.cli.spread.splitting import rows_of_shards, write_shards
from htctune.cli.submit.recall import remember
from htctune.cli.submit.request import Request, parse_request
from htctune.data.corpus.input_files import find_input
from htctune.data.corpus.items import Corpus, input_corpus
from htctune.data.corpus.survey import survey_input
from htctune.data.unpacking import is_model_archive
from htctune.errors import UserError
from htctune.log import printable, size
from htctune.models.source import ModelSource, find_model
from htctune.models.training_note import texts_of_model
from htctune.pools import LARGE_FILE_BYTES
from htctune.settings.flags import run_name
from htctune.storage.archive import checksums_of, fingerprint
from htctune.storage.record import RECORD_FILE
from htctune.storage.replacing import Replacer
from htctune.storage.store import MODEL, Store, changes_between, run_folder
from htctune.tasks import TASKS
from htctune.tasks.as_trained import as_trained

UNNAMED = "unnamed-prediction"


def request_to_predict(words: list[str]) -> Request:
    if words and not words[0].startswith("-") and "=" not in words[0]:
        raise UserError(f"Expected one PATTERN, but found {words[0]} too. Put the pattern in quotes: 'corpus/*.csv'")
    request = parse_request([f"run={UNNAMED}", f"script={kit_file('predict.py')}", *words])
    if not request.predicts:
        raise UserError(f"{request.script} is missing, or no copy of predict.py. Run: htctune init --upgrade")
    if "model_to" in request.macros:
        raise UserError("model_to= is for models. Predictions come home, where they are put together.")
    return request


class ShardedPrediction:
    def __init__(self, model: str, pattern: str, request: Request) -> None:
        """Names the prediction after its model, input and settings, so that the same command finds the same runs."""
        request.values |= {"model_name_or_path": _model_of(model), "input_file": pattern}
        settings = request.prediction_settings()
        self.files, self.source = find_input(settings, is_one_job=False), find_model(settings, {})
        self.settings = settings = as_trained(settings, self.source, TASKS)

        self.identity = settings.identity() | {"model": self.source.pin, "input": fingerprint(self.files)}
        self.identity |= {name: getattr(settings, name) for name in ("keep_columns", "output_format", "answer_pattern")}
        if request.run == UNNAMED:
            checksum = xxhash.xxh32_hexdigest(json.dumps(self.identity, sort_keys=True).encode())[:6]
            path = Path(settings.model_name_or_path)
            is_a_runs = path.name == MODEL or path.match(f"{MODEL}-*.tar")
            stem = re.sub(r"[^A-Za-z0-9._-]", "-", path.parent.name if is_a_runs else path.name).lstrip("._-")
            request.run = f"{stem[:60] or MODEL}-predict-{checksum}"
        request.macros["sends_data"] = "false"
        request.macros["inputs"] = ",".join(dict.fromkeys([*request.inputs, *_files_of(self.source)]))
        self.request = request
        self.plan = ShardPlan.read(request.run)
        if self.plan and (changes := changes_between(self.plan.identity, self.identity)):
            raise UserError(
                f"{request.run} was begun with another model, input or settings:\n{changes}\nGive run= a new name."
            )
        if self.plan and settings.start_over and any(map(self.plan.result_of, self.plan.rows)):
            raise UserError(f"Shards of {request.run} have finished, and stay. To start over, give run= a new name.")

    def requests(self, jobs: int, busy: set[str], look_only: bool) -> list[Request]:
        """Returns a request for each shard that is neither home nor `busy`.

        Reads the input, and writes missing shards.
        """
        from htctune.tasks.model_tokenization import ModelTokenization

        if Store(run_folder(self.request.run)).read_record():
            raise UserError(f"{self.request.run} is a run of its own. Give run= a new name.")
        tokenization = ModelTokenization(self.source, TASKS[self.settings.task](self.settings))
        corpus = input_corpus(tokenization.task, self.files, tokenization.class_names(), texts_of_model(self.source))
        is_new = not self.plan
        if not self.plan:
            survey = survey_input(corpus, tokenization)
            for line in [f"Input: {survey.describe()}.", *(f"Warning: {remark}" for remark in survey.remarks)]:
                print(printable(line))
            corpus.reads_labels = False
            rows = rows_of_shards(corpus, survey, jobs)
            digits = len(str(len(rows)))
            runs = [run_name([f"{self.request.run}-{index + 1:0{digits}}of{len(rows)}"]) for index in range(len(rows))]
            kept = survey.kept_columns(self.settings.keep_columns)
            self.plan = ShardPlan(
                self.request.run, self.identity, dict(zip(runs, rows, strict=True)), kept, survey.used
            )
            self.plan.labelled, self.plan.classes = survey.labelled, tokenization.class_names()
            self.plan.test = {"remarks": survey.remarks}
        plan = self.plan
        if not look_only:
            corpus.reads_labels = False
            # A new plan knows its shards' checksums, by which it tells its own runs, only once it has cut them all.
            self._cut(corpus, plan, list(plan.rows) if is_new else self._unfinished(plan, busy), is_new)
        return [self._request_for(run, plan) for run in self._unfinished(plan, busy)]

    def _unfinished(self, plan: ShardPlan, busy: set[str]) -> list[str]:
        return [run for run in plan.rows if run not in busy and not plan.result_of(run)]

    def _cut(self, corpus: Corpus, plan: ShardPlan, runs: list[str], is_new: bool) -> None:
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
                    write_shards(corpus, plan, drafts)
                    if fingerprint(self.files) != self.identity["input"]:
                        raise UserError(f"{corpus.name} has changed while it was being read. Predict again.")
                plan.inputs |= checksums_of(drafts)
                for run in runs:
                    inventory = inventory_of(run, self.request.staging)
                    if (
                        inventory.record
                        and inventory.has_work
                        and not (self.settings.start_over and not inventory.has_model)
                    ):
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

    def describe(self, waiting: int) -> str:
        rows = self.plan.rows if self.plan else {}
        return (
            f"{sum(rows.values()):,} rows in {len(rows)} shard(s), of which {len(rows) - waiting} are finished or in "
            f"the queue. Once all have finished, `htctune status` puts them in results/{self.request.run}/predictions."
        )

    def _request_for(self, run: str, plan: ShardPlan) -> Request:
        whole = self.request
        left_out = [*OF_THE_FILES, *(["answer_pattern"] if len(plan.rows) > 1 else [])]
        values = {name: value for name, value in whole.values.items() if name not in left_out}
        values["input_file"] = str(plan.shard_file(run, whole.staging))
        values |= {"is_shard": "true"} if len(plan.rows) > 1 else {}
        values |= {"keep_columns": plan.kept} if plan.kept else {}
        values |= {"model_revision": self.source.revision} if self.source.revision else {}
        inventory = inventory_of(run, whole.staging)
        if (
            inventory.has_work and not inventory.checkpoints
        ):  # its result is lost or changed, and it cannot deliver again
            values["start_over"] = "true"
        sent = [] if whole.staging else [str(plan.shard_file(condor.EACH_RUN, ""))]
        return replace(whole, run=run, values=values, macros=whole.macros | {"inputs": ",".join(whole.inputs + sent)})

    def _refuse_large(self, shards: list[Path]) -> None:
        largest = max((path.stat().st_size for path in shards), default=0)
        if largest > LARGE_FILE_BYTES and self.request.pool in PLACES and not self.request.staging:
            raise UserError(
                f"A shard has {size(largest)}, and files over 1 GB must not travel from the access point. "
                f"Give staging=, or delete results/{self.request.run} and give more --jobs."
            )


def _model_of(name: str) -> str:
    """Returns the path of a run's model, or else the folder or Hub id that was named."""
    if "/" not in name and (run_folder(name) / MODEL).is_dir():
        return str(run_folder(name) / MODEL)
    record = Store(Path(name) if "/" in name else run_folder(name)).read_record()
    if record and record.is_delivered_elsewhere:
        if not is_model_archive(str(record.delivered_to)):
            raise UserError(f"{name} delivered {record.delivered_to}, which is no file here. Give its present path.")
        return str(record.delivered_to)
    if "/" not in name and not Path(name).exists():
        raise UserError(
            f"There is no model in results/{name}/model. If the run has not finished: htctune export {name}. "
            "For a model from the Hub, give its whole id, with the owner."
        )
    folder = Path(name, MODEL) if Path(name, MODEL).is_dir() else Path(name)
    is_here = folder.exists() and folder.absolute().is_relative_to(Path.cwd())
    return os.path.relpath(folder) if is_here else str(folder)


def _files_of(source: ModelSource) -> list[str]:
    """Lists the model's files that have to travel.

    Folders that are named by their full path are read where they are.
    """
    paths = [Path(each.name) for each in (source, source.base) if each and not each.on_hub]
    paths += [paths[0].with_name(RECORD_FILE)] if paths and paths[0].name == MODEL else []
    return [str(path) for path in paths if path.exists() and not path.is_absolute()]
