"""Queues a prediction: a job for each shard that is neither home nor in the queue."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from htctune.cli.libraries import import_without_torch, use_one_thread
from htctune.cli.lock import alone
from htctune.cli.runs.names import run_named
from htctune.cli.runs.status import describe_whole
from htctune.cli.runs.views import view_of
from htctune.cli.spread.of_a_function import ShardedFunction, request_to_map
from htctune.cli.spread.of_a_model import ShardedPrediction, request_to_predict
from htctune.cli.spread.shard_plan import ShardPlan
from htctune.cli.spread.sharded import Sharded
from htctune.cli.submit.frozen import run_here
from htctune.cli.submit.recall import name_in, note_of, recall
from htctune.cli.submit.sending import queue_for, run_checks, send
from htctune.errors import UserError
from htctune.log import printable


def predict(model: str, pattern: str, words: list[str], jobs: int, dry_run: bool, local: bool, no_check: bool) -> None:
    make = partial(ShardedPrediction, run_named(model), pattern, request_to_predict(words))
    _spread(make, jobs, dry_run, local, no_check)


def map_rows(
    script: Path, pattern: str, words: list[str], jobs: int, dry_run: bool, local: bool, no_check: bool
) -> None:
    _spread(partial(ShardedFunction, request_to_map(script, pattern, words)), jobs, dry_run, local, no_check)


def go_on(plan: ShardPlan, words: list[str], dry_run: bool, local: bool, no_check: bool) -> None:
    """Submits a prediction's missing shards, for `htctune submit PREDICTION`."""
    if local:
        raise UserError(f"{plan.name} is cut into shards for a pool. Leave --local out, or predict under a new name.")
    if not note_of(plan.name).exists():
        raise UserError(f"How {plan.name} was submitted is not noted in logs/. Give the same command again.")
    name = name_in(words)
    request = recall([plan.name, *(word for word in words if word not in (name, f"run={name}"))])

    def make() -> Sharded:
        if plan.code:
            return ShardedFunction(request)
        return ShardedPrediction(request.values["model_name_or_path"], request.values["input_file"], request)

    _spread(make, len(plan.rows), dry_run, local, no_check)


def _spread(make: Callable[[], Sharded], jobs: int, dry_run: bool, local: bool, no_check: bool) -> None:
    if not local:
        use_one_thread()
    import_without_torch()
    with alone(not dry_run):
        prediction = make()
        request = prediction.request
        if prediction.plan and (prediction.plan.is_whole() if dry_run else prediction.plan.gather(mends=True)):
            print(printable(describe_whole(prediction.plan)))
            return
        if local and prediction.plan:
            raise UserError(f"{request.run} is cut into shards for a pool. Leave --local out, or give run= a new name.")
        if not no_check:
            run_checks([prediction.request] * jobs, on_a_pool=not local)
        if local and not dry_run:
            del request.macros["sends_data"]  # a later job of this run would have no shard
            run_here(prediction.request)
        queue = queue_for(dry_run)
        waiting = prediction.requests(jobs, set(queue), look_only=dry_run)
        if not (dry_run or waiting) and prediction.plan and prediction.plan.gather(mends=True):
            print(printable(describe_whole(prediction.plan)))
            return
        print(prediction.describe(len(waiting)))
        shards = prediction.plan.rows if prediction.plan else {}
        if held := [run for run in shards if run in queue and view_of(run, queue[run], None).state == "held"]:
            print(f"{', '.join(held)}: held. To replace such jobs, first run: htctune stop {request.run}")
        if waiting:
            send(waiting, dry_run)
