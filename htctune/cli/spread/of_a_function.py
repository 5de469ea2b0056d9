"""`htctune map SCRIPT PATTERN`: one run of the user's script for each shard."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from htctune.cli.spread.shard_plan import ShardPlan
from htctune.cli.spread.sharded import Sharded, request_to_spread, safe_name, show_input
from htctune.cli.spread.splitting import rows_of_shards, shards_of
from htctune.cli.submit.request import Request
from htctune.data.corpus.file_shards import ENDING, write_file_shard
from htctune.data.corpus.input_files import find_input
from htctune.data.corpus.map_input import PATH, PLACE, MapInput
from htctune.data.formats.files import FILE
from htctune.data.formats.writers import column_types, write_records
from htctune.errors import UserError
from htctune.job.named_files import checksums_of_named
from htctune.job.software import checksum_of
from htctune.settings.flags import as_flags, without_flags
from htctune.settings.mapping import OF_THE_FILES


def request_to_map(script: Path, pattern: str, words: list[str]) -> Request:
    request = request_to_spread(script, words)
    if not script.is_file():
        raise UserError(f"There is no script {script}. Check the path.")
    if not request.maps:
        raise UserError(f"{script} does not call htctune.start(htctune.MapSettings). See docs/own-function.md.")
    request.script_flags.append(f"--input_file={pattern}")
    return request


class ShardedFunction(Sharded):
    def __init__(self, request: Request) -> None:
        settings, flags = request.map_settings()
        files = find_input(settings, is_one_job=False)
        self.settings, self.input = settings, MapInput(settings, files)
        identity = settings.identity(flags) | self.input.pins()
        identity |= {name: getattr(settings, name) for name in ("keep_columns", "output_format")}
        named = checksums_of_named(request.script, without_flags(flags, ["input_file"])).items()
        # A job can write to a file that it reaches by its full path.
        identity |= {f"file {path}": checksum for path, checksum in named if path.is_dir() or not path.is_absolute()}
        super().__init__(request, files, identity, f"{safe_name(request.script.stem)[:60] or 'script'}-map")
        self.code = checksum_of(request.script)
        if self.plan and self.plan.code != self.code:
            self._accept_new_code(self.plan)

    def _accept_new_code(self, plan: ShardPlan) -> None:
        """A script may be mended. But once all shards have finished, no row would get the new one's answer."""
        changed = f"{self.request.script} or a module that it imports has changed since {plan.name} was submitted."
        if all(map(plan.result_of, plan.rows)):
            raise UserError(f"{changed} Its result stays as it is. To answer the rows anew, give run= a new name.")
        print(f"Warning: {changed} Rows that have an answer keep it. To answer all anew, give run= a new name.")
        plan.code = self.code

    def new_plan(self, jobs: int) -> ShardPlan:
        survey = self.input.survey(self.input)
        show_input(self.input.describe(survey), survey.remarks)
        survey.kept_columns(self.settings.keep_columns)  # which refuses a wrong name
        rows = self.named_shards(rows_of_shards(self.input, self.input.size_of, jobs))
        ending = ENDING if self.input.has_files else "parquet" if self.input.is_parquet else "jsonl"
        return ShardPlan(self.request.run, self.identity, rows, [], survey.columns, ending=ending, code=self.code)

    def write_shards(self, plan: ShardPlan, paths: dict[str, Path]) -> None:
        import pyarrow as pa

        schema = None
        if self.input.is_parquet:
            types = column_types(self.input.tables, (row.record for row in self.input), plan.used)
            schema = pa.schema(types | {PLACE: pa.string()})
        for path, rows in shards_of(self.input, plan, paths):
            if self.input.has_files:
                write_file_shard(path, ((row.cells[PATH], row.record[FILE]) for row in rows))
            else:
                records = ({name: row.record.get(name) for name in plan.used} | {PLACE: row.place} for row in rows)
                write_records(path, records, [], schema)

    def request_with(self, plan: ShardPlan, values: dict[str, Any]) -> Request:
        left_out = {*values, *(OF_THE_FILES if self.input.tables else ())}
        flags = without_flags(self.request.script_flags, left_out)
        return replace(self.request, script_flags=[*flags, *as_flags(values)])
