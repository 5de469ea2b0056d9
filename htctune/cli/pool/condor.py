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

from htctune.cli.pool import submit_file
from htctune.errors import MachineError, UserError

EACH_RUN = "\0"  # stands for the name of the run, which differs between the jobs of one cluster
NEEDS = ["RequestCpus", "RequestMemory", "RequestDisk", "RequestGPUs", "GPUsMinMemory"]
NEEDS += ["GPUsMinCapability", "GPUsMaxCapability", "GPUsMinRuntime"]
# With max_idle= or max_materialize=, a cluster is a factory, which makes its jobs a few at a time.
FACTORY_RUNS = "HtctuneRuns"  # lists the runs of all those jobs
SUBMITTED_ON_HOLD = 15  # a hold that the event log does not show
CHOOSY_UNTIL = "HtctuneChoosyUntil"  # when a job that has failed stops waiting for a better machine


@dataclass
class QueuedJob:
    id: str
    staging: str
    needs: dict[str, float]
    starts: int = 0
    on_ospool: bool = False
    code: Path = Path()  # the folder of its run.sh
    ad: Any = None  # all that HTCondor knows of it; None while a factory has yet to make the job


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
    """Parses train.sub as `condor_submit train.sub name=value ...` would."""
    # The bindings would drop the words of an `error :` line, so it becomes a macro. The first one counts.
    text = submit_file.whole_text(macros["pool"])
    text = re.sub(r"^[ \t]*error[ \t]*: *(.*)", r"if ! defined refusal\nrefusal = \1\nendif", text, flags=re.MULTILINE)
    os.environ["HTCTUNE_LOOK_ONLY"] = "1" if look_only else ""  # for presubmit.sh
    os.environ["HTCTUNE_COMMAND"] = "1"
    with bindings() as htcondor:
        try:
            description = htcondor.Submit(as_lines(macros) + text)
        except (ValueError, RuntimeError, htcondor.HTCondorException) as error:
            raise UserError(_reason_of_scripts(macros) or f"train.sub: {str(error).strip()}") from None
        finally:
            del os.environ["HTCTUNE_LOOK_ONLY"], os.environ["HTCTUNE_COMMAND"]
    if "refusal" in description:
        raise UserError(description.expand("refusal"))
    return description


def macros_of_pool(macros: dict[str, str], names: list[str]) -> dict[str, str]:
    """Returns the values that the pool's file leaves in the named macros, given those of the command line."""
    if refusal := _refusal_of("check-lines.sh", macros["pool"]):
        raise UserError(refusal)
    text = submit_file.whole_text(macros["pool"], Path("submit", f"{macros['pool']}.sub"))
    with bindings() as htcondor:
        try:
            description = htcondor.Submit(as_lines(macros) + text)
        except (ValueError, RuntimeError, htcondor.HTCondorException) as error:
            raise UserError(f"submit/{macros['pool']}.sub: {str(error).strip()}") from None
    values = {name: description.expand(name) for name in names if name in description}
    return {name: value.replace("''", "'").replace('""', '"') for name, value in values.items() if value}


def as_lines(macros: dict[str, str]) -> str:
    return "".join(f"{name} = {_literal(name, value)}\n" for name, value in macros.items())


def quote_arguments(words: list[str]) -> str:
    """Quotes the words for the args= macro, so that each arrives as it was typed."""
    return " ".join(f"'{_double_quotes(word)}'" for word in words)


def submit(
    macros: dict[str, str],
    runs: list[str],
    before_queue: Callable[[], None] = lambda: None,
    flags: Sequence[list[str]] = (),
) -> int:
    """Queues the runs as one cluster, and returns its id. Each may have `flags` of its own."""
    description = describe(macros | {"run": runs[0]})
    if "max_idle" in description or "max_materialize" in description:
        description[f"MY.{FACTORY_RUNS}"] = f'"{",".join(runs)}"'
    items = [{"run": run} for run in runs]
    for item, words in zip(items, flags if len(runs) > 1 else [], strict=False):
        item["args"] = _literal("args", quote_arguments(words))
    with bindings() as htcondor:
        issue_credentials(description)
        schedd = htcondor.Schedd()
        before_queue()
        return schedd.submit(description, itemdata=iter(items)).cluster()


def queued_jobs() -> dict[str, QueuedJob]:
    """Returns this user's unfinished jobs from this folder or with staging, by run.

    It queries the scheduler, so never call it in a loop.
    """
    jobs = {}
    for ad in _own_jobs([]):
        found = re.search(r"STAGING_DIR=((?:'[^']*'|[^ '])*)", ad.get("Environment", ""))
        staging = re.sub(r"'((?:[^']|'')*)'", lambda m: m[1].replace("''", "'"), found[1]) if found else ""
        if not (staging or _is_from_here(ad)):
            continue
        needs = {name: ad.eval(name) for name in NEEDS if name in ad}
        facts = (staging, needs, ad.get("NumJobStarts", 0), "JobDurationCategory" in ad, Path(ad["Cmd"]).parent)
        if "ProcId" in ad:
            jobs[ad["HtctuneRun"]] = QueuedJob(f"{ad['ClusterId']}.{ad['ProcId']}", *facts, ad)
        jobs |= {run: QueuedJob(f"{ad['ClusterId']}.{process}", *facts) for process, run in _runs_to_come(ad).items()}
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


def act(action: Literal["Hold", "Remove"], job: str | int, reason: str) -> None:
    """Holds or removes one job, or a whole cluster if `job` is its number."""
    with bindings() as htcondor:
        jobs = job if isinstance(job, int) else [job]
        # The bindings drop a reason that comes without a subcode.
        htcondor.Schedd().act(getattr(htcondor.JobAction, action), jobs, reason=(reason, 0))


def jobs_here(marked_by: str = "HtctuneRun") -> dict[str, Any]:
    """Returns the attribute `marked_by` of each of this folder's jobs that has it, by the job's id."""
    ads = _own_jobs(["ClusterId", "ProcId", marked_by, "Iwd"], marked_by)
    return {f"{ad['ClusterId']}.{ad['ProcId']}": ad[marked_by] for ad in ads if _is_from_here(ad) and "ProcId" in ad}


def factories_here() -> dict[int, list[str]]:
    """Returns this folder's clusters that have yet to make some of their jobs, each with all of its runs."""
    ads = _own_jobs([], FACTORY_RUNS)
    return {ad["ClusterId"]: ad[FACTORY_RUNS].split(",") for ad in ads if _is_from_here(ad) and _runs_to_come(ad)}


def frozen_folders() -> set[Path]:
    """Lists the copies of the code that the jobs in the queue start from."""
    return {Path(".frozen", *Path(ad["Cmd"].rpartition(".frozen/")[2]).parts[:1]) for ad in _own_jobs(["Cmd"])}


def _own_jobs(attributes: list[str], marked_by: str = "HtctuneRun") -> list[Any]:
    """Returns the ads of this user's unfinished jobs, whole if no attributes are named.

    An ad with no ProcId is that of a factory.
    """
    mine = f'Owner == "{getpass.getuser()}" && {marked_by} isnt undefined && !member(JobStatus, {{3, 4}})'
    with bindings() as htcondor:
        return htcondor.Schedd().query(mine, attributes, opts=htcondor.QueryOpt.IncludeClusterAd)


def _is_from_here(ad: Any) -> bool:
    return Path(ad["Iwd"]).resolve() == Path.cwd()


def _runs_to_come(ad: Any) -> dict[int, str]:
    """Returns a factory's runs that have no job yet, by the ProcId that each will get."""
    runs = [] if "ProcId" in ad or FACTORY_RUNS not in ad else ad[FACTORY_RUNS].split(",")
    return dict(list(enumerate(runs))[ad.get("JobMaterializeNextRow", 0) :])


def _reason_of_scripts(macros: dict[str, str]) -> str:
    """Runs train.sub's scripts again to learn why one refused, since the bindings drop their messages."""
    pool, secrets = macros["pool"], macros.get("secrets", macros.get("wandb", "false"))
    return _refusal_of("check-lines.sh", pool) or _refusal_of("presubmit.sh", pool, secrets, macros.get("run", "demo"))


def _refusal_of(script: str, *arguments: str) -> str:
    command = ["/bin/sh", f"htctune/access/{script}", *arguments]
    environment = os.environ | {"HTCTUNE_LOOK_ONLY": "1", "HTCTUNE_COMMAND": "1"}
    output = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    return output.partition("error : ")[2].strip()


def issue_credentials(description: Any) -> None:
    """Issues the job's credentials, as condor_submit does. Without them, OSDF may refuse the job's transfers."""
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
