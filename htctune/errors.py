"""The exit codes that train.sub acts on, and the errors that lead to them."""

import errno
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_BUG = 1
EXIT_CHECKPOINT = 85

GPU_FAULTS = ("CUDA error", "CUDA driver", "CUDA unknown error", "cuDNN error", "NCCL")
# CUDA's own libraries take memory past torch's allocator, and have their own words for finding none.
NO_GPU_MEMORY = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
DISK_FAULTS = {*NO_ROOM, errno.EIO, errno.ESTALE}
FULL_DISK = ("enough disk space", "No space left on device", "Disk quota exceeded")  # from libraries that keep no errno
CONNECTION_FAULTS = {"TransportError", "LocalEntryNotFoundError", "OfflineModeIsEnabled"}
XET_FAULTS = ("CAS Client Error", "CAS service error")


class Failure(Exception):
    """An expected failure. Its message names the cause and the fix, so no traceback is shown."""

    exit_code: int


class UserError(Failure):
    """Another try would fail the same way, so the job is held."""

    exit_code = 2


class MachineError(Failure):
    """This machine or a service is at fault, so the job tries another machine."""

    exit_code = 75


class HubIsBusy(MachineError):
    def __init__(self, status: int, subject: str = "a model or data set") -> None:
        self.status = status
        if status == 429:
            cause = "the Hub's rate limit has not lifted in time. HF_TOKEN in .env, with secrets=true, raises it"
        else:
            cause = f"the Hub is unreachable or busy (it answers {status})"
        super().__init__(f"Cannot download {subject}: {cause}. With `htctune pack`, a job needs no Hub.")


def explain(error: BaseException, subject: str | None = None) -> Failure | None:
    """Turns a library's error into a Failure that says whose fault it is.

    None means that it is a bug. `subject` is what was being fetched.
    """
    if isinstance(error, Failure) and not (subject and isinstance(error, HubIsBusy)):
        return error
    # datasets hides the Hub's answer behind errors of its own, so look further when something is being fetched.
    causes = list(_causes(error, hidden_too=subject is not None))
    detail = first_line(causes[-1])

    if DISK_FAULTS & {getattr(cause, "errno", None) for cause in causes} or any(mark in detail for mark in FULL_DISK):
        return MachineError(f"The disk failed: {detail}. If it was full, submit with a larger disk=.")
    if any(map(is_out_of_gpu_memory, causes)):
        return UserError(f"The GPU ran out of memory. Submit with a larger gpu_memory=. ({detail})")
    if re.search(r"cannot be converted to type \S*(Half|BFloat16)", detail):  # the first DeBERTa, for one
        return UserError(f"This model cannot run in half precision. Add --bf16 false --fp16 false. ({detail})")
    if any(mark in detail for mark in GPU_FAULTS) and "assert" not in detail:
        return MachineError(f"The GPU failed: {detail}")
    if subject or any(map(_came_from_the_hub, causes)):
        return _explain_download(causes, subject or "a model or data set", detail)
    return None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def kinds_of(error: BaseException) -> set[str]:
    """Names the classes that the error belongs to.

    They are matched by name, since importing their libraries would take seconds.
    """
    return {kind.__name__ for kind in type(error).__mro__}


def is_out_of_gpu_memory(error: BaseException) -> bool:
    return "OutOfMemoryError" in kinds_of(error) or any(mark in str(error) for mark in NO_GPU_MEMORY)


@contextmanager
def fetching(subject: str) -> Iterator[None]:
    """Names the subject in whatever the Hub raises inside the block."""
    try:
        yield
    except Exception as error:
        raise explain(error, subject) or error from None


def _explain_download(causes: list[BaseException], subject: str, detail: str) -> Failure | None:
    for cause in causes:
        if isinstance(cause, HubIsBusy):
            return HubIsBusy(cause.status, subject)
    kinds = {kind for cause in causes for kind in kinds_of(cause)}
    responses = [response for cause in causes if (response := getattr(cause, "response", None)) is not None]
    status = responses[0].status_code if responses else 0
    # The Hub gives its reason for a refusal. A proxy or a firewall on the way does not.
    reason = responses[0].headers.get("X-Error-Message") if responses else None

    if "too large to be downloaded" in detail:
        return UserError(
            f"A file of {subject} has over 50 GB, which a job cannot download. Fetch it once with `hf download`, "
            "keep it on staging or OSDF, and name it there."
        )
    if "GatedRepoError" in kinds:
        return UserError(
            f"Access to {subject} is gated. Accept its terms on huggingface.co, "
            "put HF_TOKEN in .env, and submit with secrets=true."
        )
    if "RevisionNotFoundError" in kinds:
        return UserError(
            f"The Hub has {subject}, but no such revision of it. Check --model_revision against its "
            "branches, tags and commits. A run that has begun needs the commit that it began on."
        )
    if status == 404 or kinds & {"RepositoryNotFoundError", "HFValidationError", "DatasetNotFoundError"}:
        return UserError(
            f"Cannot find {subject} here or on the Hugging Face Hub. Check the spelling. A folder must "
            "be sent with inputs=; a private repository needs HF_TOKEN in .env and secrets=true."
        )
    if status == 401 or (status == 403 and reason):
        return UserError(f"The Hub refuses access to {subject} ({reason or status}). Check HF_TOKEN in .env.")
    if status == 403:
        return MachineError(f"Cannot download {subject}: this machine's network forbids it (403). See `htctune pack`.")
    if status:
        return HubIsBusy(status, subject)
    # datasets raises a plain ConnectionError. Its subclasses, such as a broken pipe, are about other things.
    is_unreachable = kinds & CONNECTION_FAULTS or any(type(cause).__name__ == "ConnectionError" for cause in causes)
    if is_unreachable or any(mark in detail for mark in XET_FAULTS):
        return MachineError(
            f"Cannot download {subject}: the Hub is unreachable or busy ({detail}). "
            "For slots with no internet, see `htctune pack`."
        )
    return None


def _came_from_the_hub(error: BaseException) -> bool:
    """Tells whether the Hub's libraries raised the error.

    A user's script may have connections of its own, whose faults deserve their traceback.
    """
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(name.startswith(("huggingface_hub", "datasets.load")) for name in [type(error).__module__, *modules])


def _causes(error: BaseException | None, hidden_too: bool) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (error.__context__ if hidden_too else None)
