"""The `htctune` command. Each subcommand imports what it needs, so that the quick ones stay quick."""

import errno
import importlib.util
import logging
import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.live import Live
from rich.table import Table
from rich.text import Text

from htctune.cli.examples import epilog_of
from htctune.cli.libraries import import_without_torch, use_one_thread
from htctune.cli.lock import alone
from htctune.cli.pool import condor, transfers
from htctune.cli.runs import status
from htctune.cli.runs.names import run_named, with_run_named
from htctune.cli.runs.views import find_runs, one_run, queue_if_reachable, view_of
from htctune.cli.spread.shard_plan import ShardPlan
from htctune.cli.study.study_plan import Study
from htctune.cli.study.sweep_file import read_sweep
from htctune.cli.study.watch import names_and_patterns, sweep_named
from htctune.cli.submit.recall import name_in, recall
from htctune.cli.submit.request import parse_request
from htctune.cli.submit.sending import console, queue_for, run_checks, send
from htctune.errors import FULL_DISK, Failure, UserError, first_line
from htctune.log import log, printable, size
from htctune.pools import LARGE_FILE_BYTES
from htctune.secrets import redact
from htctune.version import VERSION

WATCH_SECONDS = 5
AGAIN = "Nothing is lost, and the same command completes the work."
CANNOT_WRITE = (errno.EFBIG, errno.EROFS)
PASS_THROUGH = {"ignore_unknown_options": True}

Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RUN] [name=value ...] [--flag ...]", help="train.sub's macros and the script's flags."),
]
Options = Annotated[list[str] | None, typer.Argument(metavar="[name=value ...] [--flag ...]")]
Runs = Annotated[list[str] | None, typer.Argument(metavar="[RUN ...]", help="Names, or how they begin. Default: all.")]
Staging = Annotated[str | None, typer.Option(help="Where else to look for runs. Default: $STAGING.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be sent, and send nothing.")]
NoCheck = Annotated[bool, typer.Option("--no-check", help="Go ahead without the checks.")]
Jobs = Annotated[int, typer.Option(min=1, max=1000, help="How many jobs share the rows.")]
InOneProcess = Annotated[bool, typer.Option("--local", help="Do it here, in one process and with no pool.")]
Format = Literal["table", "markdown", "latex", "csv", "json"]
Predicted = Annotated[str, typer.Argument(help="A run, a study, or a table with the column `prediction`.")]
LabelColumn = Annotated[str | None, typer.Option("--label_column", help="Of the true labels. Default: as in training.")]
IdColumn = Annotated[str | None, typer.Option("--id_column", help="A column that tells the rows apart.")]
Missing = Annotated[str | None, typer.Option("--missing_values", help="True labels that mean none, such as NA,-99.")]
TaskName = Annotated[str | None, typer.Option("--task", help="For a table. Default: by its predictions.")]

app = typer.Typer(
    help="Fine-tune on an HTCondor pool: check before the wait, submit, watch and compare.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_asked_for: bool) -> None:
    if is_asked_for:
        print(f"htctune {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Default: this folder.")] = Path(),
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Bring the kit that is there up to date.")] = False,
) -> None:
    """Write what a job needs into your project, or into a new folder. Nothing of yours is overwritten."""
    from htctune.cli.kit import upgrade_kit, write_kit

    print(printable(upgrade_kit(folder).describe() if upgrade else write_kit(folder)))


@app.command(context_settings=PASS_THROUGH)
def check(words: Words = None) -> None:
    """Find what would make a job fail, in seconds."""
    from htctune.cli.spread import submit_shards

    if plan := _prediction_in(words or []):
        submit_shards.go_on(plan, words or [], dry_run=True, local=False, no_check=False)
    else:
        run_checks([recall(with_run_named(words or []))])


@app.command(context_settings=PASS_THROUGH)
def submit(
    words: Words = None,
    dry_run: DryRun = False,
    local: Annotated[bool, typer.Option("--local", help="Train here, with no pool.")] = False,
    no_check: NoCheck = False,
) -> None:
    """Check a run, freeze its code, and queue it. For a run that exists, its name is enough."""
    from htctune.cli.spread import submit_shards
    from htctune.cli.submit.frozen import run_here

    if plan := _prediction_in(words or []):
        submit_shards.go_on(plan, words or [], dry_run, local, no_check)
        return
    with alone(not dry_run):
        request = recall(with_run_named(words or []), leave_out=["model_to"] * local)
        if not local and (job := queue_for(dry_run).get(request.run)):
            raise UserError(
                f"{request.run} is in the queue already, as job {job.id}. To replace it: htctune stop {request.run}"
            )
        if not no_check:
            run_checks([request], on_a_pool=not local)
        if local and not dry_run:
            run_here(request)
        send([request], dry_run)


def _prediction_in(words: list[str]) -> ShardPlan | None:
    """A shard's name stands for its whole prediction, which knows what each shard needs."""
    if not (name := name_in(words)):
        return None
    plan = ShardPlan.read(re.sub(r"-\d+of\d+$", "", name))
    return plan if plan and name in plan.rows else ShardPlan.read(name)


@app.command(context_settings=PASS_THROUGH)
def sweep(
    file: Path,
    words: Words = None,
    max_jobs: Annotated[int, typer.Option(help="Refuse a sweep of more runs.")] = 100,
    dry_run: DryRun = False,
    no_check: NoCheck = False,
    retry: Annotated[bool, typer.Option("--retry", help="Give a study's failed settings another try.")] = False,
) -> None:
    """Queue a grid of runs, or a whole study. Run it again to queue only what is unfinished."""
    from htctune.cli.study.submit_sweep import queue_sweep

    with alone(not dry_run):
        queue_sweep(read_sweep(file, parse_request(words or []), max_jobs), dry_run, no_check, retry)


@app.command(context_settings=PASS_THROUGH)
def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL_RUN", help="A run, a study, a model's folder or a Hub id.")],
    pattern: Annotated[str, typer.Argument(help="The file to label, or a pattern in quotes.")],
    words: Options = None,
    jobs: Jobs = 1,
    dry_run: DryRun = False,
    local: InOneProcess = False,
    no_check: NoCheck = False,
) -> None:
    """Label a corpus across the pool. Run it again to queue only what is missing."""
    from htctune.cli.spread import submit_shards

    submit_shards.predict(model, pattern, words or [], jobs, dry_run, local, no_check)


@app.command("map", context_settings=PASS_THROUGH)
def map_rows(
    script: Annotated[Path, typer.Argument(help="A script that calls job.map.")],
    pattern: Annotated[str, typer.Argument(help="A table, a folder, or a pattern in quotes.")],
    words: Options = None,
    jobs: Jobs = 1,
    dry_run: DryRun = False,
    local: InOneProcess = False,
    no_check: NoCheck = False,
) -> None:
    """Run your own function over a corpus, across the pool. Run it again to queue only what is missing."""
    from htctune.cli.spread import submit_shards

    submit_shards.map_rows(script, pattern, words or [], jobs, dry_run, local, no_check)


@app.command("status")
def show_status(
    runs: Runs = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until no job is left to wait for.")] = False,
    staging: Staging = None,
) -> None:
    """Show each run's progress, and why it is held or idle."""
    queue = queue_if_reachable()
    views = find_runs(names_and_patterns(runs or []), queue, staging)
    if watch:
        with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False, transient=True) as live:
            while status.is_worth_watching(views):
                live.update(status.render(views, queue, Study.all_here()), refresh=True)
                time.sleep(WATCH_SECONDS)
                views = find_runs(
                    names_and_patterns(runs or []), queue, staging
                )  # reads files only: the queue is not polled
    console.print(status.render(views, queue, Study.all_here()))


@app.command()
def logs(
    run: str,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends or is held.")] = False,
    staging: Staging = None,
) -> None:
    """Show the log of a running, held or finished run, with all its starts, or that of a study or a prediction."""
    from htctune.cli.runs.logs import show_log, show_sweep_log

    with suppress(KeyboardInterrupt):
        if name := sweep_named(run):
            show_sweep_log(name, staging, follow)
        elif plan := ShardPlan.read(run):
            for shard in plan.rows:
                show_log(view_of(shard, None, staging), staging, follow)
        else:
            show_log(one_run(run, {}, staging), staging, follow)


@app.command()
def stop(run: str) -> None:
    """Save a run, a sweep or a prediction, and take it out of the queue. A later submit goes on from there."""
    from htctune.cli.runs.stop import stop as stop_run
    from htctune.cli.runs.stop import stop_prediction, stop_sweep

    if name := sweep_named(run):
        stop_sweep(name)
    elif plan := ShardPlan.read(run):
        stop_prediction(plan)
    else:
        stop_run(one_run(run, {}))


@app.command(context_settings=PASS_THROUGH)
def export(
    run: str,
    words: Options = None,
    best: Annotated[bool | None, typer.Option("--best/--latest", help="Default: the best, if it is tracked.")] = None,
    local: Annotated[bool, typer.Option("--local", help="Do it here, which needs torch.")] = False,
    no_check: NoCheck = False,
) -> None:
    """Make a usable model from a checkpoint of an unfinished run, and leave that run as it is."""
    from htctune.cli.runs.checkpoint_export import OF_TRAINING, request_for_export
    from htctune.cli.submit.frozen import run_here

    if ShardPlan.read(run):
        raise UserError(f"{run} is a prediction, and has no model.")
    run = one_run(run_named(run), {}).name
    local = local or (not condor.is_reachable() and importlib.util.find_spec("torch") is not None)
    with alone():
        source = recall([run, *(words or [])], leave_out=[*OF_TRAINING, *["model_to"] * local])
        request, step = request_for_export(source, source.inventory(), best)
        if not local and request.run in condor.queued_jobs():
            raise UserError(f"The export of step {step} is in the queue already, as {request.run}.")
        if not no_check:
            run_checks([request], on_a_pool=not local)
        print(f"The model of step {step} will be in results/{request.run}/model.")
        if local:
            run_here(request)
        send([request], dry_run=False)


@app.command()
def clean(
    name: Annotated[str | None, typer.Argument(help="A run, a study or a prediction. Default: all.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show, and free nothing.")] = False,
    staging: Staging = None,
) -> None:
    """Show what staging, the spool and .frozen/ hold, and free what nothing needs. Models always stay."""
    from htctune.cli.runs.clean import find_usage

    if name and not ShardPlan.read(name):
        name = sweep_named(name) or one_run(name, {}).name
    with alone(not dry_run):
        found = find_usage(staging, name)
        for usage in found:
            if usage.is_spare and not dry_run:
                usage.free()
    table = Table(box=None, show_header=False, pad_edge=False)
    for usage in found:
        verb = "" if not usage.is_spare else "would be freed: " if dry_run else "freed: "
        table.add_row(Text(printable(str(usage.folder))), size(usage.bytes), verb + usage.why)
    for column in table.columns:
        column.overflow = "fold"
    console.print(table)
    freed = sum(usage.bytes for usage in found if usage.is_spare)
    print(f"{size(freed)} {'would be' if dry_run else 'was'} freed, of {size(sum(each.bytes for each in found))}.")


@app.command()
def report(
    runs: Runs = None,
    sort: Annotated[str | None, typer.Option(help="A column. Default: the task's main metric.")] = None,
    format: Format = "table",
    html: Annotated[Path, typer.Option(help="Where to write the page with the curves.")] = Path("results/report.html"),
    staging: Staging = None,
    by: Annotated[
        Literal["setting", "run"] | None, typer.Option(help="What a row is. Default: run for csv and json.")
    ] = None,
) -> None:
    """Rank the runs, and draw their curves."""
    from htctune.cli.report.comparison import Comparison, with_shards_joined
    from htctune.cli.report.html_file import write_page
    from htctune.cli.report.markup import print_table
    from htctune.cli.report.page import render_page

    views = find_runs(names_and_patterns(runs or []), queue_if_reachable(), staging)
    for view in views:
        if view.problem:
            print(f"{view.name} is left out: {view.problem}", file=sys.stderr)
    comparison = Comparison(with_shards_joined(views), sort, by_run=by == "run", studies=Study.all_here())
    if format == "table":
        print_table(comparison.table.texts(for_paper=False, plain_headings=False), comparison.table.legend(), console)
    else:
        print(comparison.as_text(format, by_setting=by == "setting"), end="")
    for warning in comparison.warnings():
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    write_page(html, render_page(comparison))
    print(f"The whole report is in {html}.", file=sys.stderr)


@app.command()
def compare(
    a: Predicted,
    b: Predicted,
    format: Format = "table",
    label_column: LabelColumn = None,
    id_column: IdColumn = None,
    group_column: Annotated[str | None, typer.Option("--group_column", help="Resample such rows together.")] = None,
    missing_values: Missing = None,
    task: TaskName = None,
) -> None:
    """Say whether A beats B on the same rows: each score's difference, with its 95% interval."""
    import_without_torch()
    from htctune.cli.paper import compare as comparing

    flags = {"label_column": label_column, "group_column": group_column, "missing_values": missing_values, "task": task}
    comparing.compare(a, b, id_column, **flags).show(format)


@app.command()
def estimate(
    predictions: Predicted,
    labels_file: Annotated[Path | None, typer.Option("--labels_file", help="A random sample with true labels.")] = None,
    id_column: IdColumn = None,
    by: Annotated[str | None, typer.Option(help="A column, such as the year, to estimate for each value of.")] = None,
    draw: Annotated[int | None, typer.Option(min=1, help="Write a random sample of this size, to be labelled.")] = None,
    to: Annotated[Path, typer.Option(help="Where to write that sample.")] = Path("sample.csv"),
    seed: Annotated[int, typer.Option(help="Decides which rows are drawn.")] = 0,
    format: Format = "table",
    label_column: LabelColumn = None,
    encoding: Annotated[str, typer.Option(help="Of the labels' file.")] = "utf-8",
    html: Annotated[Path, typer.Option(help="With --by: where to write the chart.")] = Path("results/estimate.html"),
    missing_values: Missing = None,
    task: TaskName = None,
) -> None:
    """Give each class's proportion in a corpus, corrected for the model's mistakes with a labelled sample."""
    import_without_torch()
    from htctune.cli.paper import chart
    from htctune.cli.paper import estimate as estimating
    from htctune.cli.report.html_file import write_page

    flags = {"label_column": label_column, "missing_values": missing_values, "task": task}
    if draw and not labels_file:
        print(printable(estimating.draw(predictions, draw, to, id_column, seed, **flags)))
    elif labels_file and id_column and not draw:
        result = estimating.estimate(predictions, labels_file, id_column, by, encoding, **flags)
        result.show(format)
        if by:
            write_page(html, chart.page_of(result, predictions, by))
            print(f"The chart is in {html}.", file=sys.stderr)
    else:
        raise UserError("Give --draw N to get a sample. Once it is labelled, give --labels_file and --id_column.")


@app.command(context_settings=PASS_THROUGH)
def pack(words: Words = None, to: Annotated[Path, typer.Option(help="The folder to put it in.")] = Path()) -> None:
    """Put a run's model and data into one archive, for slots with no internet."""
    from htctune.cli.pack import pack as make_pack

    use_one_thread()
    import_without_torch()
    request = recall(with_run_named(words or []))
    if not request.uses_settings:
        raise UserError(
            f"Cannot tell which model and data {request.script} uses: a pack is for train.py and its copies. "
            "Send the folders that your script loads with inputs=."
        )
    archive = make_pack(request.settings(), to)
    if archive.stat().st_size > LARGE_FILE_BYTES and request.pool in transfers.PLACES:
        print(f"Wrote a pack for these model and data settings. {transfers.advice_for(archive, request.pool)}")
    else:
        print(f"Wrote {archive}. Submit with the same model and data settings, and inputs={archive}")


@app.command(context_settings=PASS_THROUGH)
def selftest(
    words: Annotated[list[str] | None, typer.Argument(metavar="[name=value ...]", help="train.sub's macros.")] = None,
) -> None:
    """Prove the image, the GPU, the store and a resume with one small job, and print the verdict."""
    from htctune.cli import selftest_job as testing

    request = testing.request_for(words or [])
    run_checks([request])
    testing.submit_and_report(request)


for command in app.registered_commands:
    command.epilog = epilog_of(command.name or getattr(command.callback, "__name__", ""))


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for a terminal without Unicode
    log.addHandler(logging.StreamHandler(sys.stderr))  # for what is set aside
    log.propagate = False
    try:
        app()
    except SystemExit as end:
        if end.code == 128 + signal.SIGINT:  # which is how typer ends on Ctrl-C
            print(f"\nInterrupted. {AGAIN}", file=sys.stderr)
        raise
    except Failure as failure:
        print(redact(f"Error: {failure}"), file=sys.stderr)
        sys.exit(failure.exit_code)
    except PermissionError as error:
        print(redact(f"Error: {error.strerror}: {error.filename}"), file=sys.stderr)
        sys.exit(UserError.exit_code)
    except Exception as error:
        if not (any(mark in str(error) for mark in FULL_DISK) or getattr(error, "errno", None) in CANNOT_WRITE):
            raise
        print(redact(f"Error: Cannot write: {first_line(error)}. Make room. {AGAIN}"), file=sys.stderr)
        sys.exit(UserError.exit_code)
