"""The pools' rules that limit a run. docs/pools.md gives their sources."""

from htctune.log import duration

LARGE_FILE_BYTES = 1e9  # what is larger belongs on staging or OSDF, not in the home folder or the spool
DEFAULT_GRACE_SECONDS = 600  # from SIGTERM to the kill
PILOT_GRACE_SECONDS = 300  # the pilots that lend OSPool its machines may kill sooner than their ad says
SLOW_STORAGE_BYTES_PER_SECOND = 50e6
OSPOOL_STARTS = 30
OSPOOL_SLOT_SECONDS = 3 * 3600  # after which the next checkpoint sends the job back to the queue


def too_slow_to_save(checkpoint_bytes: float, grace_seconds: float, step_seconds: float = 0) -> str | None:
    """Returns advice, if a job may be killed before it has saved."""
    needed = step_seconds + checkpoint_bytes / SLOW_STORAGE_BYTES_PER_SECOND
    if needed <= grace_seconds / 2:
        return None
    return (
        f"A step and a save may take {duration(needed)}, and the grace period is {duration(grace_seconds)}. "
        "So the run relies on its timed checkpoints, and an eviction may lose the steps since the last. "
        "Lower --checkpoint_minutes or --batch_size, or use --lora_rank."
    )


def too_long_for_ospool(seconds_left: float, starts_used: int = 0) -> str | None:
    """Returns advice, if the rest of a run is unlikely to fit the starts that OSPool allows it."""
    starts_left = max(OSPOOL_STARTS - starts_used, 0)
    seconds_allowed = starts_left * OSPOOL_SLOT_SECONDS
    if seconds_left <= seconds_allowed:
        return None
    return (
        f"This run needs about {duration(seconds_left)} more, but OSPool may hold a job after {OSPOOL_STARTS} starts, "
        f"and the {starts_left} that are left give about {duration(seconds_allowed)}. Lower --num_train_epochs or "
        "--max_length, use fewer rows or a smaller model, or ask for a faster GPU with gpu_memory=40GB. "
        "OSPool's staff can also make an exception."
    )
