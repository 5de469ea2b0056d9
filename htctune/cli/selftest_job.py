"""Submits the self-test, waits for it, and prints its verdict."""

import time
from pathlib import Path

from htctune.cli.pool import condor
from htctune.cli.runs.status import explain_hold
from htctune.cli.runs.views import JobEvent, last_event
from htctune.cli.submit import frozen
from htctune.cli.submit.request import Request, parse_request
from htctune.errors import UserError
from htctune.storage.store import Store, run_folder

WATCH_SECONDS = 2
NEWS = {"idle": "It waits for a slot.", "running": "It has started, and takes under five minutes."}


def request_for(words: list[str]) -> Request:
    request = parse_request(["run=selftest", *words, "selftest=true"])
    if request.values or "script" in request.macros:
        raise UserError("The self-test brings its own script, model and data. Give it only macros, such as gpus=2.")
    if Store(run_folder(request.run)).read_record():
        raise UserError(f"You have a run named {request.run}, whose log this would replace. Add run=ANOTHER_NAME.")
    return request


def submit_and_report(request: Request) -> None:
    run = request.run
    output = Path("logs", f"{run}.out")
    if job := condor.queued_jobs().get(run):
        raise UserError(
            f"A self-test is in the queue already. Its verdict will be in {output}. To drop it: condor_rm {job.id}"
        )
    job_id = f"{frozen.submit([request])}.0"
    print(f"Submitted the self-test as job {job_id}. If you stop waiting, its verdict will be in {output}.", flush=True)

    event = _wait(run, job_id)
    verdict = output.read_text(errors="replace").strip() if output.is_file() else ""
    if verdict:
        print(f"\n{verdict}\n", flush=True)
    if event.state == "removed":
        raise UserError("The self-test was removed from the queue.")
    if event.state == "held":
        cause = explain_hold(run, event).partition("\nFix:")[0]
        condor.act("Remove", job_id, "The self-test has failed.")
        raise UserError("The self-test failed." if verdict else f"The self-test failed before its verdict. {cause}")


def _wait(run: str, job_id: str) -> JobEvent:
    """Reads the job's event log, since the pools forbid polling the queue."""
    state = None
    while True:
        event = last_event(run)
        if event and event.job_id == job_id and event.state != state:
            state = event.state
            if state not in NEWS:
                return event
            print(NEWS[state], flush=True)
        time.sleep(WATCH_SECONDS)
