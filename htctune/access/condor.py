"""Talks to HTCondor through its Python bindings."""

import getpass
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from htctune.access import defaults
from htctune.errors import MachineError, UserError

EACH_RUN = "\0"  # stands for the name of the run, which differs between the jobs of one cluster
NEEDS = ["RequestCpus", "RequestMemory", "RequestDisk", "RequestGPUs", "GPUsMinMemory"]
NEEDS += ["GPUsMinCapability", "GPUsMaxCapability"]


@dataclass
class QueuedJob:
    id: str
    staging: str
    needs: dict[str, float]
    starts: int = 0
    on_ospool: bool = False
    code: Path = Path()  # the folder of its run.sh


@contextmanager
def bindings() -> Iterator[Any]:
    if not (os.environ.get("CONDOR_CONFIG") or Path("/etc/condor").exists()):
        os.environ["CONDOR_CONFIG"] = os.devnull  # or the import warns at length
    try:
        import htcondor2
    except ImportError:
        raise MachineError("HTCondor's bindings exist only for Linux. Run this on the access point.") from None
    try:
        yield htcondor2
    except htcondor2.HTCondorException as error:
        raise MachineError(
            f"HTCondor refused or did not answer: {str(error).strip()}\n"
            "Run this on the access point, with bindings of the series that condor_version prints."
        ) from None


def describe(macros: dict[str, str], look_only: bool = False) -> Any:
    """train.sub, as `condor_submit train.sub name=value ...` would read it."""
    if not Path("train.sub").is_file():
        raise UserError("There is no train.sub here. Change to your kit's folder, or make one: htctune init DIR")
    # The bindings would drop the words of an `error :` line, so it becomes a macro. The first one counts.
    text = Path("train.sub").read_text(encoding="utf-8")
    text = re.sub(r"^[ \t]*error[ \t]*: *(.*)", r"if ! defined refusal\nrefusal = \1\nendif", text, flags=re.MULTILINE)
    os.environ["HTCTUNE_LOOK_ONLY"] = "1" if look_only else ""  # for presubmit.sh
    os.environ["HTCTUNE_COMMAND"] = "1"
    with bindings() as htcondor:
        try:
            description = htcondor.Submit(as_lines(macros) + text)
        except (ValueError, RuntimeError, htcondor.HTCondorException) as error:
            raise UserError(_reason_of_presubmit(macros) or f"train.sub: {str(error).strip()}") from None
        finally:
            del os.environ["HTCTUNE_LOOK_ONLY"], os.environ["HTCTUNE_COMMAND"]
    if "refusal" in description:
        raise UserError(description.expand("refusal"))
    return description


def as_lines(macros: dict[str, str]) -> str:
    return "".join(f"{name} = {_literal(name, value)}\n" for name, value in macros.items())


def quote_arguments(words: list[str]) -> str:
    """For the args= macro, so that each word arrives as it was typed."""
    return " ".join(f"'{_double_quotes(word)}'" for word in words)


def submit(
    macros: dict[str, str],
    runs: list[str],
    before_queue: Callable[[], None] = lambda: None,
    flags: Sequence[list[str]] = (),
) -> int:
    """Queue the runs as one cluster, and return its id. Each may have `flags` of its own."""
    description = describe(macros | {"run": runs[0]})
    items = [{"run": run} for run in runs]
    for item, words in zip(items, flags if len(runs) > 1 else [], strict=False):
        item["args"] = _literal("args", quote_arguments(words))
    with bindings() as htcondor:
        issue_credentials(description)
        schedd = htcondor.Schedd()
        before_queue()
        return schedd.submit(description, itemdata=iter(items)).cluster()


def queued_jobs() -> dict[str, QueuedJob]:
    """This user's unfinished jobs from this folder or with staging, by run. One query: never call it in a loop."""
    attributes = ["HtctuneRun", "ClusterId", "ProcId", "Iwd", "Environment", "Requirements", *NEEDS]
    attributes += ["Cmd", "NumJobStarts", "JobDurationCategory"]
    jobs = {}
    for ad in _own_jobs(attributes):
        found = re.search(r"STAGING_DIR=((?:'[^']*'|[^ '])*)", ad.get("Environment", ""))
        staging = re.sub(r"'((?:[^']|'')*)'", lambda m: m[1].replace("''", "'"), found[1]) if found else ""
        if staging or Path(ad["Iwd"]).resolve() == Path.cwd():
            needs = {name: ad.eval(name) for name in NEEDS if name in ad} | {"Staging": bool(staging)}
            job_id, starts = f"{ad['ClusterId']}.{ad['ProcId']}", ad.get("NumJobStarts", 0)
            jobs[ad["HtctuneRun"]] = QueuedJob(
                job_id, staging, needs, starts, "JobDurationCategory" in ad, Path(ad["Cmd"]).parent
            )
    return jobs


def is_reachable() -> bool:
    try:
        with bindings() as htcondor:
            htcondor.Schedd()
    except MachineError:
        return False
    return True


def spool_folder(job_id: str) -> Path:
    cluster, process = map(int, job_id.split("."))
    with bindings() as htcondor:
        spool = htcondor.param.get("SPOOL", "")
    return Path(spool, str(cluster % 10000), str(process % 10000), f"cluster{cluster}.proc{process}.subproc0")


def act(action: Literal["Hold", "Remove"], job_id: str, reason: str) -> None:
    with bindings() as htcondor:
        htcondor.Schedd().act(getattr(htcondor.JobAction, action), [job_id], reason=reason)


def jobs_here(marked_by: str = "HtctuneRun") -> dict[str, Any]:
    """This folder's jobs that have that attribute: its value, by the job's id."""
    ads = _own_jobs(["ClusterId", "ProcId", marked_by, "Iwd"], marked_by)
    return {f"{ad['ClusterId']}.{ad['ProcId']}": ad[marked_by] for ad in ads if Path(ad["Iwd"]).resolve() == Path.cwd()}


def frozen_folders() -> set[Path]:
    """The copies of the code that the jobs in the queue start from."""
    return {Path(".frozen", Path(ad["Cmd"]).parent.name) for ad in _own_jobs(["Cmd"])}


def _own_jobs(attributes: list[str], marked_by: str = "HtctuneRun") -> list[Any]:
    mine = f'Owner == "{getpass.getuser()}" && {marked_by} isnt undefined && !member(JobStatus, {{3, 4}})'
    with bindings() as htcondor:
        return htcondor.Schedd().query(mine, attributes)


def _reason_of_presubmit(macros: dict[str, str]) -> str | None:
    """The bindings drop the words of its refusals too, so ask it again."""
    command = ["/bin/sh", "htctune/access/presubmit.sh", *defaults.presubmit_arguments(macros)]
    output = subprocess.run(command, env=os.environ | {"HTCTUNE_LOOK_ONLY": "1"}, capture_output=True, text=True).stdout
    return output.partition("error : ")[2].strip() or None


def issue_credentials(description: Any) -> None:
    """condor_submit does this by itself. Without it, OSDF may refuse the job's transfers."""
    try:
        url = description.issue_credentials()
    except RuntimeError as error:
        raise MachineError(f"HTCondor could not issue the job's credentials: {str(error).strip()}") from None
    if url:
        raise UserError(f"HTCondor needs your consent before it can send this job's files. Visit {url}, and try again.")


def _literal(name: str, value: str) -> str:
    if "\n" in value or "$$(" in value or value.endswith("\\"):
        raise UserError(f"{name}= cannot hold a line break or $$(, or end in a backslash: HTCondor would act on it.")
    if name in ("staging", "python"):  # train.sub puts these in quotes
        value = _double_quotes(value)
    return value.replace("$", "$(DOLLAR)").replace(EACH_RUN, "$(run)")


def _double_quotes(text: str) -> str:
    return text.replace("'", "''").replace('"', '""')
