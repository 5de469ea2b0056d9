"""W&B and TensorBoard, each showing one unbroken run. Neither is imported unless asked for."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from htctune.job.run import Run
from htctune.log import log
from htctune.storage.record import is_number

Event = dict[str, Any]
Tracker = Callable[[Event], None]

WANDB_SECONDS = 15  # to connect, and again to finish
STEP = "train/global_step"


@contextmanager
def open_wandb(
    run: Run, history: list[Event], events_sent: int | None = None, on_sent: Callable[[int], None] = lambda _: None
) -> Iterator[Tracker]:
    """Opens a W&B run, and yields the function that logs an event to it.

    Whatever goes wrong costs a warning and a bounded wait. Without a server, W&B logs to a file.
    The server has had the first `events_sent` events of the history. `on_sent` is told that number as it grows.
    """
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(run.scratch)
    session = _attempt("connect", lambda: _start_wandb(run, offline=False))
    session = session or _attempt("log offline", lambda: _start_wandb(run, offline=True))
    # Each start's file replaces the last, so it has to be whole. The server gets what offline starts kept from it.
    count = len(history) if events_sent is None else events_sent
    if session and session.offline:
        count = 0

    def track(event: Event) -> None:
        nonlocal session, count
        try:
            # W&B drops data for steps that it has seen, so Trainer's step goes as a metric.
            session and session.log(_scalars(event) | {STEP: event["step"]})
        except Exception as error:
            log.warning(f"W&B failed, and training goes on without it: {error}")
            session = None
        count += 1
        if session and not session.offline:
            on_sent(count)

    for event in history[count:]:
        track(event)
    try:
        yield track
    finally:
        if session:
            _attempt("finish", lambda: _finish_wandb(run, session))


def _start_wandb(run: Run, offline: bool) -> Any:
    import wandb

    if offline:
        wandb.teardown()  # the failed attempt still holds the run's id
    offline = offline or os.environ.get("WANDB_MODE") == "offline"
    if not offline and not os.environ.get("WANDB_API_KEY"):
        raise LookupError("there is no WANDB_API_KEY. Put it in .env")
    session = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "htctune"),
        id=run.record.id,
        name=run.record.run,
        config=run.record.settings | {"git_commit": run.record.commit},
        resume=None if offline else "allow",
        mode="offline" if offline else None,
        reinit="create_new",
        settings=wandb.Settings(
            init_timeout=WANDB_SECONDS,
            finish_timeout=WANDB_SECONDS,
            finish_timeout_raises=True,
            console="off",
            silent=True,
            symlink=False,
        ),
    )
    session.define_metric("*", step_metric=STEP)
    if not offline:
        log.info(f"Logging to W&B: {session.url}")
    return session


def _finish_wandb(run: Run, session: Any) -> None:
    import wandb

    is_offline, file = session.offline, session.settings.sync_file
    try:
        session.finish()
    finally:
        wandb.teardown()  # ends W&B's helper process
    if is_offline:
        (folder := run.results / "wandb").mkdir(exist_ok=True)
        shutil.copy(file, folder)
        log.info(
            f"To upload W&B's offline log, run: wandb sync results/{run.record.run}/wandb/run-{run.record.id}.wandb"
        )


def _attempt(action: str, work: Callable[[], Any]) -> Any:
    """Calls W&B with a time limit, and turns a failure into a warning.

    The client's own timeouts do not cover every call that it makes.
    """
    outcome: list[Any] = [TimeoutError("no answer")]

    def attempt() -> None:
        try:
            outcome[0] = work()
        except Exception as error:
            outcome[0] = error

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(WANDB_SECONDS + 5)
    if isinstance(result := outcome[0], Exception):
        log.warning(
            f"W&B could not {action}: {str(result).rstrip('.') or type(result).__name__}. Training is not affected."
        )
        return None
    return result


@contextmanager
def open_tensorboard(run: Run, history: list[Event]) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    # Files of earlier starts may be lost or come back, so each start writes all, and purges what came before.
    run.claim.remove(run.results / "tensorboard")
    with SummaryWriter(str(run.results / "tensorboard"), purge_step=0, flush_secs=30) as writer:

        def track(event: Event) -> None:
            for name, value in _scalars(event).items():
                writer.add_scalar(name, value, event["step"])

        for event in history:
            track(event)
        yield track


def _scalars(event: Event) -> dict[str, float]:
    return {
        name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}": value
        for name, value in event.items()
        if name != "step" and is_number(value)
    }
