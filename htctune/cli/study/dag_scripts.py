"""What DAGMan runs on the access point before and after each stage. It reads the runs' records, and needs no torch.

python -m htctune.cli.study.dag_scripts STUDY STAGE [the exit code of the stage's DAG, once that has run]
"""

import sys
import time
import traceback
from contextlib import suppress
from functools import partial

from htctune.cli.libraries import import_without_torch, use_one_thread
from htctune.cli.lock import alone
from htctune.cli.report.comparison import Comparison
from htctune.cli.report.page import render_page
from htctune.cli.report.ranking import as_csv
from htctune.cli.runs.status import why_failed
from htctune.cli.runs.views import last_event, view_of
from htctune.cli.study import dag, replication, stages
from htctune.cli.study.study_plan import DISPUTED, METHODS, PREDICT, REPORT, Stage, Study
from htctune.cli.study.watch import describe
from htctune.errors import Failure, UserError
from htctune.log import log, start_logging
from htctune.secrets import redact

TABLES = {"table.csv": "csv", "table.md": "markdown", "table.tex": "latex"}


def before(study: Study, stage: Stage) -> int:
    study.stage = stage.name
    requests = stages.work_of(study, stage)
    if not requests:
        return dag.SKIP if stages.conclude(study, stage) else dag.AGAIN
    log.info(f"{stage.title.capitalize()} begins on {time.strftime('%Y-%m-%d')}, with {len(requests)} job(s).")
    dag.write_stage(study, stage, requests)
    return 0


def after(study: Study, stage: Stage, exit_code: str) -> int:
    if exit_code != "0":
        raise UserError(f"The DAG of {stage.title} was removed, or has failed. See {dag.folder_of(study)}.")
    return 0 if stages.conclude(study, stage, partial(_failure, study, stage)) else dag.AGAIN


def finish(study: Study) -> None:
    study.is_finished = True
    write_report(study)
    log.info(describe(study))


def write_report(study: Study) -> None:
    comparison = Comparison([view_of(run, None, None) for run in study.values], studies=[study])
    texts = {name: comparison.as_text(format, by_setting=True) for name, format in TABLES.items()}
    texts |= {REPORT: render_page(comparison), METHODS: comparison.methods() + "\n"}
    if comparison.disputed:
        texts[DISPUTED] = as_csv(comparison.disputed)
    replication.write_files(study, {name: text.encode(errors="replace") for name, text in texts.items()})
    replication.keep_versions(study, comparison.table.records)


def _failure(study: Study, stage: Stage, run: str) -> str | None:
    newest = last_event(run)
    event = newest and dag.event_in(study, stage, newest.job_id)
    if not event or event.is_queued:
        return None
    if event.state == "removed":
        return "Its job was removed."
    if event.has_failed:
        return why_failed(view_of(run, None, None))
    return "Its job has ended without the kit's result. Does the script call job.train or job.finish?"


def main(name: str, stage_name: str, exit_code: str | None = None) -> int:
    use_one_thread()
    start_logging()
    if stage_name == PREDICT:
        import_without_torch()
    study = Study.read(name)
    if not study:
        return dag.GIVE_UP
    stage = next(stage for stage in study.stages if stage.name == stage_name)
    try:
        with alone():
            if stage in study.search:
                stages.require_unchanged_inputs(study)
            code = before(study, stage) if exit_code is None else after(study, stage, exit_code)
        if stage == study.stages[-1] and code == (dag.SKIP if exit_code is None else 0):
            finish(study)
    except Exception as error:
        code, study.is_finished, study.error = dag.GIVE_UP, False, redact(str(error))
        log.info(f"The study has stopped. {error if isinstance(error, Failure) else traceback.format_exc()}")
        with suppress(Failure):  # no run may have begun
            write_report(study)
    study.write()
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
