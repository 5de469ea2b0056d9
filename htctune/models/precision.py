"""Picks the arithmetic that suits the device."""

from dataclasses import dataclass
from typing import Any

import torch

from htctune.job.machine.device import has_bf16, keep_ranks_on_the_cpu, usable_gpu
from htctune.log import log
from htctune.models.facts import overflows_in_fp16
from htctune.models.source import ModelSource

# tf32 is fp32 whose matrix products a recent GPU computes on its tensor cores, with fewer digits.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "tf32": torch.float32}


@dataclass
class Hardware:
    has_gpu: bool
    precision: str  # "bf16", "fp16" or "fp32"
    tf32: bool = False
    half_precisions: tuple[str, ...] = ()  # those that the device has, and that suit the model

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]


def autocast_dtype(device: torch.device) -> torch.dtype:
    """Gives the type in which matrices are multiplied at this moment."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else torch.float32


def detect_hardware(arguments: dict[str, Any], model: ModelSource | None) -> Hardware:
    """Picks the device and the precision. The user's `arguments` can lower the speed, but not ask the impossible."""
    if arguments.get("use_cpu") or not usable_gpu():
        keep_ranks_on_the_cpu()
        # Emulated bf16 is many times slower than fp32.
        is_native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        has_gpu, is_recent, offered = False, False, ["bf16"] if is_native else []
    else:
        is_recent = has_bf16()
        has_gpu, offered = True, ["bf16", "fp16"] if is_recent else ["fp16"]

    if model and "fp16" in offered and overflows_in_fp16(model):
        offered.remove("fp16")
        if arguments.get("fp16") or not offered:
            log.warning(f"{model.name} overflows in fp16, so it runs in {'bf16' if offered else 'fp32'}.")
        arguments = arguments | {"fp16": False}

    precision = offered[0] if offered and arguments.get(offered[0]) is not False else "fp32"
    for name in ("bf16", "fp16"):
        if arguments.get(name) and name in offered:
            precision = name
        elif arguments.get(name):
            log.warning(f"This device has no native {name}, so that setting is ignored.")
    return Hardware(has_gpu, precision, is_recent and arguments.get("tf32", True), tuple(offered))
