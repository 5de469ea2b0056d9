"""Picks the precision in which a delivered model predicts, for the test and for predict.py alike."""

from pathlib import Path
from typing import Any

import torch

from htctune import sizes
from htctune.errors import MachineError
from htctune.log import log
from htctune.models.facts import weight_sizes
from htctune.models.precision import Hardware
from htctune.models.source import model_files
from htctune.tasks.model_tokenization import ModelTokenization

PRECISION = "precision.txt"  # in a checkpoint


def choose_precision(
    hardware: Hardware,
    arguments: dict[str, Any],
    tokenization: ModelTokenization,
    in_4_bits: bool,
    begun_in: str | None,
) -> str:
    """Keeps `begun_in`, the precision of the predictions so far, wherever the device allows that."""
    has_room_for_fp32 = in_4_bits or not hardware.has_gpu or _fits_in_fp32(tokenization)
    possible = list(hardware.half_precisions) if hardware.has_gpu else ["bf16", "fp16"]  # a CPU can emulate both
    if has_room_for_fp32:
        possible += ["fp32", "tf32"] if hardware.tf32 else ["fp32"]
    if begun_in and begun_in in possible:
        return begun_in

    precision = _preferred(hardware, arguments, tokenization)
    if precision == "fp32" and not has_room_for_fp32:
        precision = hardware.precision  # in which a base under an adapter is trained, so that it fits here too
    return "tf32" if precision == "fp32" and hardware.tf32 and not is_ruled_out("tf32", arguments) else precision


def is_ruled_out(precision: str | None, arguments: dict[str, Any]) -> bool:
    """Tells whether the user's flags forbid this precision.

    --bf16 false rules out tf32 too, so that there is a way to get the same arithmetic on every device.
    """
    return arguments.get(str(precision)) is False or (precision == "tf32" and arguments.get("bf16") is False)


def is_half_asked_for(arguments: dict[str, Any]) -> bool:
    return bool(arguments.get("bf16") or arguments.get("fp16"))


def _preferred(hardware: Hardware, arguments: dict[str, Any], tokenization: ModelTokenization) -> str:
    """Picks the precision of the saved weights, as `pipeline` does, unless the user or the device rules it out."""
    if tokenization.task.head.merged_dtype != "auto":
        if is_half_asked_for(arguments):
            log.warning("Half precision is too coarse for this task's predictions, so that setting is ignored.")
        return "fp32"
    if is_half_asked_for(arguments):
        return hardware.precision
    saved = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(tokenization.config.dtype)
    if not saved or is_ruled_out(saved, arguments):
        return "fp32"
    if saved in hardware.half_precisions:
        return saved
    return hardware.precision if hardware.has_gpu else "fp32"  # a GPU has no memory to spare


def _fits_in_fp32(tokenization: ModelTokenization) -> bool:
    """Tells whether the model fits the GPU in fp32. It judges by the kind of GPU, never by what happens to be free."""
    pickled = [path for path in model_files(tokenization.model.with_weights()) if path.suffix == ".bin"]
    weights = 4 * sum(weight_sizes(tokenization.model).values()) or sum(path.stat().st_size for path in pickled)
    return sizes.prediction_bytes(weights) + sizes.CUDA_OVERHEAD <= torch.cuda.get_device_properties().total_memory


def precision_so_far(resume_from: Path | None) -> str | None:
    """Reads the precision of the saved predictions, if there are any."""
    return (resume_from / PRECISION).read_text() if resume_from and (resume_from / PRECISION).exists() else None


def require_same_precision(so_far: str, now: str) -> None:
    if (so_far, now) == ("tf32", "fp32"):  # the same weights and types, so that is not worth a wait for another GPU
        log.warning(
            "The predictions so far are in tf32, which this device lacks. The rest are in fp32, with more digits."
        )
    elif so_far != now:
        raise MachineError(
            f"The predictions so far are in {so_far}, which this GPU lacks or has no room for. "
            "They are kept, and the job looks for a GPU like the one that it began on."
        )
