"""Shows a run's whole log, wherever HTCondor keeps its parts at the moment."""

import re
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from htctune.cli.pool import condor
from htctune.cli.runs.views import RunView, folders_of, runs_of_sweep, view_of
from htctune.cli.study import watch
from htctune.cli.study.study_plan import Study
from htctune.log import printable
from htctune.storage.archive import peek_folder
from htctune.storage.store import LOGS, Store, earlier_log

WATCH_SECONDS = 5  # each look at a running job asks the access point's scheduler
TAIL_SECONDS = 15
MAX_BYTES = 50_000_000
FIRST_LINE_OF_A_START = re.compile(r"^(?=\d\d:\d\d:\d\d  Run \S+ on )", re.MULTILINE)


def show_log(run: RunView, staging: str | None, follow: bool) -> None:
    shown: Counter[str] = Counter()
    seen_at = None
    while True:
        if run.event != seen_at or not (run.event and run.event.is_queued):  # a queued job's files change only then
            seen_at = run.event
            _print_new(stored_log(run, staging).splitlines(), shown)
        if run.event and run.event.state == "running":
            _print_new(_live_lines(run.event.job_id), shown)
        if not follow or run.state not in ("idle", "running"):
            break
        time.sleep(WATCH_SECONDS)
        run = view_of(run.name, None, staging)
    if not shown:
        print(f"{run.name} is {run.state}, and has written no log yet.")


def show_sweep_log(name: str, staging: str | None, follow: bool) -> None:
    """Prints a study's log of its stages and choices. A plain grid has none, so its runs' logs are printed in turn."""
    if not (study := Study.read(name)):
        for run in runs_of_sweep(name):
            show_log(view_of(run, None, staging), staging, follow)
        return
    shown: Counter[str] = Counter()
    while follow and watch.is_at_work(study):
        _print_new(_read(study.log).splitlines(), shown)
        time.sleep(WATCH_SECONDS)
    _print_new(_read(study.log).splitlines(), shown)
    if (study := Study.read(name)) and not study.is_finished:
        print(printable(watch.describe(study)))


def stored_log(run: RunView, staging: str | None) -> str:
    """Returns the log of all of a run's starts.

    HTCondor's files hold all that a start printed. The job's own copies fill in the starts that those lack.
    """
    outputs = [earlier_log(run.name), *(Path("logs", f"{run.name}.{kind}") for kind in ("out", "err"))]
    if run.event and run.event.is_queued:
        outputs += [condor.spool_folder(run.event.job_id) / f"_condor_std{kind}" for kind in ("out", "err")]
    printed = _by_first_line(start for path in outputs for start in FIRST_LINE_OF_A_START.split(_read(path)))
    copies = _by_first_line(text for _, text in sorted(_copies(run, staging)))

    starts = []
    for first_line, text in printed.items():
        while first_line in copies:  # so the copies before this one come first
            earliest = next(iter(copies))
            copy = copies.pop(earliest)
            if earliest == first_line:
                text += "".join(line for line in copy.splitlines(True) if line not in text and not _is_error(line))
            else:
                starts.append(printed.get(earliest, copy))
        starts.append(text)
    return "".join(dict.fromkeys([*starts, *copies.values()]))


def _is_error(line: str) -> bool:
    """Tells whether the line is an error. Errors have no time of day, and are in the .err file."""
    return not re.match(r"\d\d:\d\d:\d\d ", line)


def _copies(run: RunView, staging: str | None) -> Iterator[tuple[str, str]]:
    for folder in folders_of(run.name, run.event, staging):
        yield from ((path.name, _read(path)) for path in (folder / LOGS).glob("*.txt"))
        for checkpoint in Store(folder).checkpoints()[:1]:
            yield from ((name, text.decode(errors="replace")) for name, text in peek_folder(checkpoint, LOGS).items())


def _by_first_line(texts: Iterable[str]) -> dict[str, str]:
    """Returns the longest copy of each start's log, by its first line."""
    longest: dict[str, str] = {}
    for text in filter(None, texts):
        first_line = text.partition("\n")[0] if FIRST_LINE_OF_A_START.match(text) else text
        longest[first_line] = max(longest.get(first_line, ""), text.rstrip("\n") + "\n", key=len)
    return longest


def _live_lines(job_id: str) -> list[str]:
    """Fetches a running job's whole log. With -follow, condor_tail of HTCondor 25 would repeat and tear lines."""
    command = ["condor_tail", "-maxbytes", str(MAX_BYTES), job_id]
    with suppress(FileNotFoundError, subprocess.TimeoutExpired):  # it waits for a job that has just left its slot
        output = subprocess.run(command, capture_output=True, timeout=TAIL_SECONDS).stdout
        return output.decode(errors="replace").split("\n")[:-1]
    return []


def _print_new(lines: Iterable[str], shown: Counter[str]) -> None:
    """Prints the lines that have not been shown yet. Each source starts at the beginning of the log."""
    seen: Counter[str] = Counter()
    for line in lines:
        seen[line] += 1
        if seen[line] > shown[line]:
            shown[line] += 1
            print(printable(line), flush=True)


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
