"""What the commands that queue jobs share: they check, show what they found, and send."""

import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from htctune.cli.check.findings import Findings
from htctune.cli.libraries import import_without_torch, use_one_thread
from htctune.cli.pool import condor
from htctune.cli.runs.views import queue_if_reachable
from htctune.cli.study.study_plan import Study
from htctune.cli.submit.request import Request
from htctune.data import hub
from htctune.errors import UserError
from htctune.log import printable
from htctune.secrets import redact

CHECK_WAIT_SECONDS = 5  # for a busy Hub; what it holds is then "not checked"
LEVEL_COLOURS = {"ok": "green", "warning": "yellow", "not checked": "dim", "problem": "bold red"}

console = Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 200)


def run_checks(requests: list[Request], on_a_pool: bool = True, study: Study | None = None) -> Findings:
    from htctune.cli.check.all_checks import check as find_mistakes

    if on_a_pool:
        use_one_thread()
    import_without_torch()
    hub.be_patient(CHECK_WAIT_SECONDS)
    findings = find_mistakes(requests, on_a_pool, study)
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        table.add_row(
            Text(finding.level, LEVEL_COLOURS[finding.level]), finding.topic, Text(printable(redact(finding.text)))
        )
    console.print(table)
    if count := sum(finding.level == "problem" for finding in findings):
        raise UserError(f"Fix the {count} problem(s) above, and give the command again.")
    return findings


def queue_for(dry_run: bool) -> dict[str, condor.QueuedJob]:
    return queue_if_reachable() if dry_run else condor.queued_jobs()


def send(requests: list[Request], dry_run: bool) -> None:
    from htctune.cli.submit import frozen as submitting

    if dry_run:
        print(submitting.dry_run(requests))
        return
    cluster = submitting.submit(requests)
    print(
        f"Submitted {', '.join(request.run for request in requests)} as cluster {cluster}. Next: htctune status --watch"
    )
