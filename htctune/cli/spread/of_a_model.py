"""`htctune predict MODEL_RUN PATTERN`: one run of predict.py for each shard."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from htctune.cli.places import kit_file
from htctune.cli.spread.shard_plan import ShardPlan
from htctune.cli.spread.sharded import Sharded, request_to_spread, safe_name, show_input
from htctune.cli.spread.splitting import rows_of_shards, shards_of
from htctune.cli.submit.request import Request
from htctune.data.corpus.input_files import find_input
from htctune.data.corpus.items import Corpus, Item, input_corpus
from htctune.data.corpus.survey import survey_input
from htctune.data.formats.writers import column_types, write_records
from htctune.data.unpacking import is_model_archive
from htctune.errors import UserError
from htctune.models.source import ModelSource, find_model
from htctune.models.training_note import texts_of_model
from htctune.settings.mapping import OF_THE_FILES
from htctune.storage.archive import fingerprint
from htctune.storage.record import RECORD_FILE
from htctune.storage.store import MODEL, Store, run_folder
from htctune.tasks import TASKS
from htctune.tasks.as_trained import as_trained

if TYPE_CHECKING:
    from htctune.tasks.model_tokenization import ModelTokenization


def request_to_predict(words: list[str]) -> Request:
    request = request_to_spread(kit_file("predict.py"), words)
    if not request.predicts:
        raise UserError(f"{request.script} is missing, or no copy of predict.py. Run: htctune init --upgrade")
    return request


class ShardedPrediction(Sharded):
    def __init__(self, model: str, pattern: str, request: Request) -> None:
        request.values |= {"model_name_or_path": _model_of(model), "input_file": pattern}
        settings = request.prediction_settings()
        files, self.source = find_input(settings, is_one_job=False), find_model(settings, {})
        self.settings = settings = as_trained(settings, self.source, TASKS)
        identity = settings.identity() | {"model": self.source.pin, "input": fingerprint(files)}
        identity |= {name: getattr(settings, name) for name in ("keep_columns", "output_format", "answer_pattern")}
        request.macros["inputs"] = ",".join(dict.fromkeys([*request.inputs, *_files_of(self.source)]))
        path = Path(settings.model_name_or_path)
        name = path.parent.name if path.name == MODEL or path.match(f"{MODEL}-*.tar") else path.name
        super().__init__(request, files, identity, f"{safe_name(name)[:60] or MODEL}-predict")

    @cached_property
    def tokenization(self) -> "ModelTokenization":
        from htctune.tasks.model_tokenization import ModelTokenization

        return ModelTokenization(self.source, TASKS[self.settings.task](self.settings))

    @cached_property
    def corpus(self) -> Corpus:
        task, classes = self.tokenization.task, self.tokenization.class_names()
        return input_corpus(task, self.files, classes, texts_of_model(self.source))

    def new_plan(self, jobs: int) -> ShardPlan:
        survey = survey_input(self.corpus, self.tokenization)
        show_input(survey.describe(), survey.remarks)
        if len(survey.questions) > 1:
            names = " and ".join(map(repr, survey.questions[:2]))
            raise UserError(f"The text is in different columns, such as {names}. Name it alike in all files and rows.")
        self.corpus.reads_labels = False
        rows = self.named_shards(rows_of_shards(self.corpus, Item.characters, jobs))
        kept = survey.kept_columns(self.settings.keep_columns)
        plan = ShardPlan(self.request.run, self.identity, rows, kept, survey.used, test={"remarks": survey.remarks})
        plan.labelled, plan.classes = survey.labelled, self.tokenization.class_names()
        return plan

    def write_shards(self, plan: ShardPlan, paths: dict[str, Path]) -> None:
        import pyarrow as pa

        corpus, columns, schema = self.corpus, list(dict.fromkeys([*plan.kept, *plan.used])), None
        corpus.reads_labels = False
        if plan.identity["output_format"] == "parquet":
            schema = pa.schema(column_types(corpus.files, (item.record for item in corpus), columns))
        always = columns if schema else plan.kept  # so that all shards come out with the same columns
        for path, rows in shards_of((item.record for item in corpus), plan, paths):
            records = ({name: row.get(name) for name in columns if name in row or name in always} for row in rows)
            write_records(path, records, columns, schema)

    def request_with(self, plan: ShardPlan, values: dict[str, Any]) -> Request:
        left_out = [*OF_THE_FILES, *(["answer_pattern"] if len(plan.rows) > 1 else [])]
        values = {name: value for name, value in self.request.values.items() if name not in left_out} | values
        values |= {"is_shard": "true"} if len(plan.rows) > 1 else {}
        values |= {"keep_columns": plan.kept} if plan.kept else {}
        values |= {"model_revision": self.source.revision} if self.source.revision else {}
        return replace(self.request, values=values)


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
