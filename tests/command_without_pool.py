"""The htctune command for tests/lives.py, with the folder queue/ in place of HTCondor's queue.

python command_without_pool.py htctune WORDS...    or, as DAGMan would:    ... step STUDY STAGE [EXIT_CODE]
"""

import json
import secrets
import sys
from pathlib import Path

from htctune.cli import libraries
from htctune.cli.pool import condor

libraries.import_without_torch = lambda: None  # the fork server has imported it

from htctune.cli import main  # noqa: E402
from htctune.cli.study import dag, dag_scripts  # noqa: E402
from htctune.cli.submit.frozen import Frozen  # noqa: E402


def submit(macros, runs, before_queue=lambda: None, flags=()):
    before_queue()
    for run in runs:
        own = {name: value.replace(condor.EACH_RUN, run) for name, value in macros.items()}
        with Path("queue", run).open("x") as file:
            json.dump(own | {"job": secrets.token_hex()}, file)
    return 1


def submit_study(study, stages):
    study.write()
    Path("stages").write_text(" ".join(stage.name for stage in stages))
    return "1"


def write_stage(study, stage, requests):
    (frozen := Frozen(requests, kit=requests[0].script.parent)).write()
    submit(frozen.macros(), [request.run for request in requests])


condor.queued_jobs = lambda: {path.name: condor.QueuedJob("1.0", "", {}, ad={}) for path in Path("queue").iterdir()}
condor.jobs_here, condor.is_reachable = lambda *_: {}, lambda: True
condor.frozen_folders = lambda: set(Path(".frozen").glob("*"))
condor.submit, dag.submit, dag.write_stage = submit, submit_study, write_stage

if sys.argv.pop(1) == "step":
    sys.exit(dag_scripts.main(*sys.argv[1:]))
main.main()
