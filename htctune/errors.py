"""The exit codes that train.sub acts on, and the errors that lead to them."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_BUG = 1
EXIT_CHECKPOINT = 85


class Failure(Exception):
    """An expected failure. Its message names the cause and the fix, so no traceback is shown."""

    exit_code: int


class UserError(Failure):
    """Another try would fail the same way, so the job is held."""

    exit_code = 2


class MachineError(Failure):
    """This machine or a service is at fault, so the job tries another machine."""

    exit_code = 75


def explain(error: BaseException, subject: str | None = None) -> Failure | None:
    """Say whose fault a library's error is. None means that it is a bug. `subject` is what was being fetched."""
    if isinstance(error, Failure):
        return error
    # datasets hides the Hub's answer behind errors of its own, so look further when something is being fetched.
    causes = list(_causes(error, hidden_too=subject is not None))
    subject = subject or "a model or data set"
    # Classes are matched by name, since importing their libraries would take seconds.
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    statuses = {getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes} - {0}
    detail = str(causes[-1]).strip().partition("\n")[0]

    if "GatedRepoError" in kinds:
        return UserError(
            f"Access to {subject} is gated. Accept its terms on huggingface.co, "
            "put HF_TOKEN in .env, and submit with secrets=true."
        )
    if statuses & {401, 403, 404} or kinds & {"HFValidationError", "DatasetNotFoundError"}:
        return UserError(
            f"Cannot find {subject} here or on the Hugging Face Hub. Check the spelling. A folder must "
            "be sent with inputs=; a private repository needs HF_TOKEN in .env and secrets=true."
        )
    if statuses or kinds & {"TransportError", "ConnectionError", "LocalEntryNotFoundError"}:
        return MachineError(
            f"Cannot download {subject}: the Hub is unreachable or busy ({detail}). "
            "For slots with no internet, see `htctune pack`."
        )
    if "OutOfMemoryError" in kinds:
        return UserError(f"The GPU ran out of memory. Submit with a larger gpu_memory=. ({detail})")
    if any(mark in detail for mark in ("CUDA error", "CUDA driver", "NCCL")) and "assert" not in detail:
        return MachineError(f"The GPU failed: {detail}")
    disk_faults = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE}
    if disk_faults & {getattr(cause, "errno", None) for cause in causes} or "enough disk space" in detail:
        return MachineError(f"The disk failed: {detail}. If it was full, submit with a larger disk=.")
    return None


@contextmanager
def fetching(subject: str) -> Iterator[None]:
    """Name the subject in whatever the Hub raises inside the block."""
    try:
        yield
    except Exception as error:
        raise explain(error, subject) or error from None


def _causes(error: BaseException | None, hidden_too: bool) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (error.__context__ if hidden_too else None)
