"""Writes a study's workflow for DAGMan, HTCondor's manager of jobs that depend on each other.

The study's DAG is a chain of its stages. Each stage is a DAG of its own, which dag_scripts.py writes just before it
begins, since only then is it known which runs take part.
"""

import itertools
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from htctune.cli.kit import PACKAGE
from htctune.cli.pool import condor, submit_file
from htctune.cli.runs.views import JobEvent, last_event_in
from htctune.cli.study.study_plan import Stage, Study
from htctune.cli.submit.frozen import Frozen
from htctune.cli.submit.request import Request
from htctune.errors import MachineError, UserError

MARK = "HtctuneStudy"  # the attribute by which the command knows a study's DAGMan
AGAIN, GIVE_UP, SKIP = 1, 2, 3  # what a step's exit code tells DAGMan
MAX_JOBS_AT_ONCE = 1000
MAX_TRIES = 10  # of a stage whose settings all fail
# What the steps need of the user's environment. Never a secret, since anyone can read that of a job.
VARIABLES = ["HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "XDG_CACHE_HOME"]

CONFIG = """\
# Or DAGMan would give up on a warning, such as that its log lies in /tmp.
DAGMAN_USE_STRICT = 0
"""

# These come last in each job's copy of train.sub, and change only what becomes of a job that its rules would hold.
POLICY = """\
# A held job would keep the whole study waiting, so it leaves the queue, unless machines were at fault.
on_exit_remove = ($(on_exit_remove)) || ({hold})
on_exit_hold = ({hold}) && ($(on_exit_hold_subcode)) =?= {machine_fault}
"""


def folder_of(study: Study) -> Path:
    """Returns the folder of the study's DAG files.

    Each submission has its own, since a DAGMan that was removed may still be writing.
    """
    return study.folder / f"dag-{study.submissions}"


def last_event(study: Study) -> JobEvent | None:
    """Returns the last event of the study's DAGMan."""
    return last_event_in(folder_of(study) / "study.dag.dagman.log")


def last_event_of_stage(study: Study) -> JobEvent | None:
    """Returns the last event of the DAGMan of the stage that has begun last."""
    return last_event_in(folder_of(study) / "study.dag.nodes.log")


def is_queued(study: Study) -> bool:
    return bool((event := last_event(study)) and event.is_queued)


def event_in(study: Study, stage: Stage, job_id: str) -> JobEvent | None:
    """Returns the job's last event, or None if the job is not one of that stage's."""
    return last_event_in(folder_of(study) / f"{stage.name}.dag.nodes.log", job_id)


def submit(study: Study, stages: list[Stage]) -> str:
    """Submits the study's DAG, and returns the cluster of the DAGMan job."""
    description = condor.describe(study.macros | {"run": next(iter(study.values))})
    condor.issue_credentials(description)
    study.submissions += 1
    study.write()
    folder = folder_of(study)
    folder.mkdir(exist_ok=True)
    train_sub = _as_it_is_now(study.macros["pool"], description)
    (folder / "train.sub").write_text(train_sub, encoding="utf-8")
    (folder / "config").write_text(CONFIG)
    _write_step(study, folder / "step.sh")
    (folder / "study.dag").write_text(_chain(stages, folder))

    variables = ",".join(sorted({*VARIABLES, *_variables_in(train_sub)}))
    options = ["-batch-name", study.name, "-include_env", variables, "-append", f'+{MARK} = "{study.name}"']
    try:
        done = subprocess.run(["condor_submit_dag", *options, folder / "study.dag"], capture_output=True, text=True)
    except FileNotFoundError:
        raise MachineError("There is no condor_submit_dag here. Run this on the access point.") from None
    if not (cluster := re.search(r"submitted to cluster (\d+)", done.stdout)):
        raise MachineError(f"HTCondor refused the study: {(done.stderr or done.stdout).strip()}")
    return cluster[1]


def write_stage(study: Study, stage: Stage, requests: list[Request]) -> None:
    folder = folder_of(study)
    frozen = Frozen(requests, kit=requests[0].script.parent)
    frozen.write()
    train_sub = (folder / "train.sub").read_text(encoding="utf-8")
    lines = [f"CONFIG {folder}/config"]
    for index, request in enumerate(requests):
        path = folder / f"{request.run}.sub"
        path.write_text(condor.as_lines(frozen.macros(index) | {"run": request.run}) + train_sub, encoding="utf-8")
        lines += [f"JOB {request.run} {path}"]
    lines += ["# A failed run does not fail the stage: the step after it reads every run's record."]
    lines += [
        "SCRIPT POST ALL_NODES /bin/true",
        "CATEGORY ALL_NODES runs",
        f"MAXJOBS runs {jobs_at_once(study.macros)}",
    ]
    (folder / f"{stage.name}.dag").write_text("\n".join(lines) + "\n")


def jobs_at_once(macros: dict[str, str]) -> int:
    """Returns how many jobs a study may queue at once.

    That is at most half of what the access point allows a user, so that their other jobs have room.
    """
    with condor.bindings() as htcondor:
        limits = [MAX_JOBS_AT_ONCE, int(htcondor.param.get("MAX_JOBS_PER_OWNER", 0)) // 2]
    limits += [int(macros[name]) for name in ("max_idle", "max_materialize") if macros.get(name, "").isdecimal()]
    return min(filter(None, limits))


def _chain(stages: list[Stage], folder: Path) -> str:
    lines = [f"CONFIG {folder}/config"]
    for name in (stage.name for stage in stages):
        lines += [
            "",
            f"SUBDAG EXTERNAL {name} {folder}/{name}.dag",
            f"SCRIPT PRE {name} {folder}/step.sh {name}",
            f"SCRIPT POST {name} {folder}/step.sh {name} $RETURN",
            f"PRE_SKIP {name} {SKIP}",
            f"RETRY {name} {MAX_TRIES} UNLESS-EXIT {GIVE_UP}",
        ]
    lines += ["", *(f"PARENT {first.name} CHILD {second.name}" for first, second in itertools.pairwise(stages))]
    return "\n".join(lines) + "\n"


def _write_step(study: Study, path: Path) -> None:
    """Writes the script that DAGMan runs before and after each stage.

    It runs this very command's code, and not the kit's copy in the current folder.
    """
    variables = f"TRANSFORMERS_VERBOSITY=error PYTHONPATH={shlex.quote(str(PACKAGE.parent))}"
    python = f"{variables} exec {shlex.quote(sys.executable)} -P"
    path.write_text(f'#!/bin/sh\n{python} -m htctune.cli.study.dag_scripts {study.name} "$@" >>{study.log} 2>&1\n')
    path.chmod(0o755)


def _as_it_is_now(pool: str, description: Any) -> str:
    """Returns train.sub with its included files and commit filled in, so that later edits leave the study alone."""
    # That check has passed, and would look at the files as they are later.
    text = re.sub(r"^include command : .*check-lines\.sh.*$", "", submit_file.whole_text(pool), flags=re.MULTILINE)
    head, count = re.subn(r"^queue *1? *\s*\Z", "", text, flags=re.MULTILINE | re.IGNORECASE)
    if not count:
        raise UserError("For a study, the last line of train.sub must be `queue`.")
    policy = POLICY.format(hold=description.get("on_exit_hold", "false"), machine_fault=MachineError.exit_code)
    return f"{head}{policy}commit = {description.get('commit', '')}\n\nqueue\n"


def _variables_in(train_sub: str) -> list[str]:
    """Lists the environment variables that train.sub reads. DAGMan gets only the ones that it is told of."""
    passed_on = re.findall(r"^\s*getenv\s*=(.*)", train_sub, re.MULTILINE)
    return [*re.findall(r"\$ENV\((\w+)", train_sub), *re.findall(r"[\w*]+", " ".join(passed_on))]
