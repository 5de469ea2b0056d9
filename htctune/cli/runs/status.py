"""Shows how each run is doing, and says why one is held or idle."""

import errno
import re
import signal
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from rich.console import Group
from rich.table import Table
from rich.text import Text

from htctune.cli.pool import matchmaking
from htctune.cli.pool.condor import CHOOSY_UNTIL, SUBMITTED_ON_HOLD, QueuedJob
from htctune.cli.runs.views import JobEvent, RunView, is_held_by_stop, view_of
from htctune.cli.spread.shard_plan import ShardPlan
from htctune.cli.study import watch
from htctune.cli.study.study_plan import Study
from htctune.errors import MachineError, UserError
from htctune.log import duration, printable, score
from htctune.pools import too_long_for_ospool
from htctune.storage.record import Record, gpu_hours, is_number, why_stuck
from htctune.tasks import main_metrics
from htctune.tasks.metrics.scoring import describe, hint_at_estimate

COLOURS = {"running": "green", "finished": "blue", "idle": "yellow", "held": "red", "failed": "red", "killed": "red"}
BAR_WIDTH = 10
HEADINGS = ("Run", "State", "Step", "Progress", "Loss", "Evaluation", "Left", "Device", "Starts", "GPU hours", "Age")


def render(runs: list[RunView], queue: dict[str, QueuedJob], studies: Collection[Study] = ()) -> Group:
    table = Table(box=None, pad_edge=False)
    for heading in HEADINGS:
        table.add_column(heading, overflow="fold")
    for run in runs:
        state = Text(run.state, COLOURS.get(run.state, ""))
        table.add_row(Text(run.name), state, *(Text(printable(cell)) for cell in _progress(run)))
    return Group(table, *(Text(f"\n{printable(note)}") for note in _notes(runs, queue, studies) if note))


def _notes(runs: list[RunView], queue: dict[str, QueuedJob], studies: Collection[Study]) -> Iterator[str | None]:
    study_of = {run.name: study for run in runs for study in studies if study.has_run(run.name)}
    # A sweep's runs all ask for the same, so one explanation of their wait does.
    first_idle = {run.membership.sweep: run for run in reversed(runs) if run.membership and run.state == "idle"}
    for run in runs:
        job, study = queue.get(run.name), study_of.get(run.name)
        if not (run.membership and run.state == "idle") or run is first_idle[run.membership.sweep]:
            yield _in_study(run, job, study) if study else _next_step(run, job)
        yield _warning(run, job)
        if not run.membership or (study and run.name in study.settings.get(study.chosen or "", [])):
            yield from run.warnings
    yield from _of_predictions([run for run in runs if run.name not in study_of], queue)
    yield from (watch.describe(study) for study in studies if any(run.name in study.values for run in runs))


def is_worth_watching(runs: list[RunView]) -> bool:
    """Tells whether any of the runs will go on by itself.

    Between its stages a study has no run in the queue. One that waits for a held run needs its user.
    """
    states = {run.state for run in runs}
    studies = [study for study in Study.all_here() if any(run.name in study.values for run in runs)]
    return bool(states & {"idle", "running"}) or ("held" not in states and any(map(watch.is_at_work, studies)))


def describe_whole(plan: ShardPlan) -> str:
    whole = f"{plan.name} is whole: all {sum(plan.rows.values()):,} rows are in {plan.predictions}."
    warnings = [*plan.test.get("remarks", []) * ("scored" in plan.test), *plan.test.get("warnings", [])]
    hint = [hint_at_estimate(plan.name)]
    lines = [whole, *describe(plan.test), *(f"Warning: {warning}" for warning in warnings)]
    return "\n".join(lines + hint * bool(plan.classes and "tagging" not in plan.identity))


def _of_predictions(runs: list[RunView], queue: dict[str, QueuedJob]) -> Iterator[str]:
    """Yields the progress of each prediction that has a shard among the runs, and gathers those that are complete."""
    views = {run.name: run for run in runs}
    for plan in (plan for plan in ShardPlan.all_here() if plan.rows.keys() & views.keys()):
        try:
            if plan.gather():
                yield describe_whole(plan)
                continue
        except UserError as error:
            yield str(error)
            continue
        shards = [views.get(name) or view_of(name, None, None) for name in plan.rows]
        done = sum(shard.record.step for shard in shards if shard.record)
        queued = {shard.name for shard in shards if shard.event and shard.event.is_queued}
        queued |= {name for name, job in queue.items() if not job.ad}
        waiting = [shard for shard in shards if shard.name not in queued]
        is_missing = any(shard.state != "finished" for shard in waiting) or len(waiting) == len(shards)
        advice = f" To submit what is missing: htctune submit {plan.name}" if is_missing else ""
        yield f"{plan.name} is not whole yet: {done:,} of {sum(plan.rows.values()):,} rows are done.{advice}"


def _next_step(run: RunView, job: QueuedJob | None) -> str | None:
    if run.event and run.state == "held":
        return f"{run.name} is held. {explain_hold(run.name, run.event, job)}"
    if run.event and run.state == "idle":
        return f"{run.name} has been idle for {_since(run.event.time)}. {_explain_idle(run.name, run.event, job)}"
    if job and not job.ad:
        return None  # what is known of it is of an earlier job
    if run.state == "failed":
        return f"{run.name} failed. {why_failed(run)}\nFix: correct that, and submit it again."
    if run.record and run.state in ("stopped", "paused", "removed", "killed") and run.record.checkpoint_step:
        if run.record.is_prediction:
            return f"{run.name} has saved {run.record.checkpoint_step:,} rows. {how_to_go_on(run.record)}."
        saved = f"{run.name} has saved step {run.record.checkpoint_step}."
        return f"{saved} {how_to_go_on(run.record)}. For a model now: htctune export {run.name}"
    if run.state == "killed":
        return f"{run.name} was killed before it saved. Submit it again."
    if run.state == "undelivered":
        return (
            f"{run.name} has done all its steps, but {run.missing_file} is not there.\n"
            f"Fix: htctune submit {run.name} delivers it again from the last checkpoint, unless `clean` has freed that."
        )
    if run.record and run.state == "finished" and run.record.is_delivered_elsewhere:
        return f"{run.name} has delivered {run.record.delivered_to}"
    return None


def _in_study(run: RunView, job: QueuedJob | None, study: Study) -> str | None:
    """Returns advice on a run of a study. The study submits its runs, so the usual advice does not hold."""
    if run.state == "failed":
        return f"{run.name} failed. {why_failed(run)}"
    if run.state == "undelivered":
        return _next_step(run, job)
    if run.state == "held" and run.event and is_held_by_stop(run.event):
        return f"{run.name} is held, since `htctune stop` was cut off.\nFix: htctune stop {study.name}"
    if run.state == "held":
        advice = f"The study waits for it. To ask for other resources: htctune stop {study.name}, and sweep again."
        advice += f" To go on without its setting: htctune stop {run.name}" * (run.name in study.values)
        return f"{_next_step(run, job)}\n{advice}"
    return _next_step(run, job) if run.state == "idle" else None


def why_failed(run: RunView) -> str:
    if run.record and run.record.state == "failed" and run.record.error:
        return run.record.error
    if run.event and run.event.details.get("TerminatedBySignal") == signal.SIGKILL:
        return "It was killed by signal 9. It may need more memory=."
    return _last_error(run.name)


def how_to_go_on(record: Record) -> str:
    other_way = (
        ", and so does the same condor_submit, but without start_over" if record.settings.get("start_over") else ""
    )
    return f"`htctune submit {record.run}` goes on from there{other_way}"


def _warning(run: RunView, job: QueuedJob | None) -> str | None:
    is_stuck = run.record and run.state in ("idle", "running") and why_stuck(run.record)
    advice = run.problem or is_stuck or _forecast(run, job)
    return f"{run.name}: {advice}" if advice else None


def _forecast(run: RunView, job: QueuedJob | None) -> str | None:
    if job and job.on_ospool and run.record and run.record.seconds_left:
        return too_long_for_ospool(run.record.seconds_left, job.starts)
    return None


def _progress(run: RunView) -> list[str]:
    if not (record := run.record) or not (record.max_steps or record.step):
        return []
    fraction = record.step / record.max_steps if record.max_steps else 0  # a plain loop does not tell its end
    filled = BAR_WIDTH if record.state == "finished" else int(BAR_WIDTH * fraction)
    return [
        f"{record.step}/{record.max_steps or '?'}{' rows' * record.is_prediction}",
        "#" * filled + "-" * (BAR_WIDTH - filled),
        "" if record.loss is None else f"{record.loss:.3f}",
        _last_metric(record),
        duration(record.seconds_left) if record.seconds_left else "",
        next((start.device for start in reversed(record.starts) if start.device), ""),
        str(len(record.starts)),
        f"{gpu_hours(record):.2f}" if gpu_hours(record) else "",
        _since(record.updated),
    ]


def _last_metric(record: Record) -> str:
    scores = {name: value for name, value in (record.metrics or record.evaluation).items() if is_number(value)}
    name = next((name for name in main_metrics([record.settings.get("task")]) if name in scores), None)
    return f"{name.removeprefix('eval_')} {score(scores[name], 3)}" if name else ""


def explain_hold(run: str, event: JobEvent, queued: QueuedJob | None = None) -> str:
    job, reason = event.job_id, event.details.get("HoldReason", "")
    code, subcode = event.details.get("HoldReasonCode"), event.details.get("HoldReasonSubCode")
    release, resubmit = (
        f"condor_release {job}",
        f"htctune stop {run} (condor_rm {job} would delete the spool), and submit it again",
    )
    retried = "It is released by itself within an hour, up to four times."
    if is_held_by_stop(event):
        return f"`htctune stop` has begun to take it out of the queue, and was cut off.\nFix: htctune stop {run}"
    if code == 1:
        return f"It was held by hand.\nFix: {release}"
    if (code, subcode) == (3, 2):
        return f"Its input needs a fix: {_last_error(run)}\nFix: correct that, then {resubmit}."
    if (code, subcode) == (3, 75):
        return f"Several machines failed it: {_last_error(run)}\n{retried} Or, once that has passed: {release}"
    if code == 35:
        return f"A machine could not pull its image. ({reason})\n{retried} htctune check tests the image."
    if code == 6:
        return f"A machine could not start it. ({reason})\n{retried}"
    if (code, subcode) == (3, 45):
        return f"Its container does not start. ({reason})\nFix: htctune check tests the image. Then {release}"
    if (code, subcode) == (3, 128 + signal.SIGKILL):
        return f"It was killed twice, which mostly means too little memory.\nFix: {resubmit} with more memory=."
    if code == 3:
        return f"It crashed twice: {_last_error(run)}\nFix: correct the code or its libraries, then {resubmit}."
    if code == 34 or (code, subcode) in ((21, 102), (21, 103), (21, 104)):
        name = "Disk" if subcode in (103, 104) else "Memory"
        doubled = f"{2 * queued.needs[f'Request{name}']:.0f}" if queued else "AMOUNT"
        fix = f"condor_qedit {job} Request{name} {doubled} && {release}"
        return f"It used more {name.lower()} than it asked for. ({reason})\nFix: {fix}"
    if code in (46, 47) and queued and queued.on_ospool:
        return f"It ran out of time without a checkpoint.\nFix: {resubmit} with a lower --checkpoint_minutes."
    if code in (46, 47) or "failed to complete in" in reason:
        return f"It reached the pool's time limit. {retried}"
    if code in (12, 13) and subcode != errno.ENOENT:
        return f"A file could not be transferred. ({reason})\n{retried} Or, once there is room or a way: {release}"
    if code in (12, 13, 32, 33):
        return f"A file could not be transferred. ({reason})\nFix: put the file in place or make room, then {release}"
    return f"{reason}\nFix: once that is dealt with, {release}"


def _last_error(run: str) -> str:
    path = Path("logs", f"{run}.err")
    text = path.read_text(errors="replace").strip() if path.is_file() else ""
    if crash := re.search(r"Fatal Python error: (.*)(?s:.*?)most recent call first\):\n\s*(File .*)", text):
        return f"{crash[1]}, at {crash[2]} (see {path})"
    _, is_ours, message = f"\n{text}".rpartition("\nError: ")
    if is_ours and "Traceback" not in message:
        return message
    return f"{text.rpartition(chr(10))[2]} (see {path})"


def _explain_idle(run: str, event: JobEvent, job: QueuedJob | None) -> str:
    if event.has_slot:
        return "It now has a slot, which is fetching its files and its image. That can take some minutes."
    if job is None or job.ad is None:
        return "It waits for a slot."
    if job.ad.get("HoldReasonCode") == SUBMITTED_ON_HOLD:
        return f"It was submitted on hold.\nFix: condor_release {job.id}"
    details = f"condor_q -better-analyze {job.id}"
    try:
        count = matchmaking.able_to_run(job)
    except matchmaking.NoSlot as reason:
        return f"{reason}\nUnless such a slot joins the pool, htctune stop it and change that. Details: {details}"
    except MachineError:
        return f"For the reason, run: {details}"
    choosy_until = job.ad.eval(CHOOSY_UNTIL) if CHOOSY_UNTIL in job.ad else 0
    if job.ad.get("NumJobCompletions") and (seconds := choosy_until - time.time()) > 0:
        choosy = f"It looks for a better machine, and in {duration(seconds)} takes any of {count:,} slot(s)."
        return f"It has failed: {_last_error(run)}\n{choosy}"
    return f"{count:,} slot(s) could run it, and it waits for its turn. Details: {details}"


def _since(moment: float) -> str:
    return duration(max(0, time.time() - moment))
