"""What the self-test proves. Each function returns what it saw, or raises the reason why a real job would fail."""

import importlib
import os
import platform
import random
import secrets
import shutil
import tempfile
import time
from pathlib import Path

from htctune.errors import EXIT_CHECKPOINT, MachineError, UserError
from htctune.job.machine import slot
from htctune.job.run import Run
from htctune.job.software import LIBRARIES
from htctune.log import size
from htctune.resume.guard import require_known_trainer
from htctune.selftest.eviction import STEPS, evict_and_resume
from htctune.settings import JobSettings
from htctune.storage.archive import extract_archive, write_archive
from htctune.storage.claim import Claim
from htctune.storage.store import run_folder

STORE_BYTES = 32_000_000
# How far rounding may move a result, as a fraction of its size. A recent GPU multiplies fp32 with TF32's few digits.
PRODUCT_TOLERANCE = 0.01
STEP_TOLERANCE = {"fp32": 0.01, "fp16": 0.03, "bf16": 0.1}


def image() -> str:
    versions = [f"Python {platform.python_version()}"]
    for name in LIBRARIES:
        try:
            versions.append(f"{name} {importlib.import_module(name).__version__}")
        except ImportError as error:
            raise UserError(f"The image cannot import {name}: {error}. Build it again: see docs/image.md.") from None
    require_known_trainer()
    return f"{slot.image() or 'No container'}: {', '.join(versions)}"


def store(run: str) -> str:
    """Writes an archive as a checkpoint is written, and reads it back."""
    staging = Run(JobSettings(run)).staging  # which refuses a folder that cannot be written to
    folder = run_folder(f"{run}-{secrets.token_hex(4)}", staging) if staging else run_folder(run) / "store-test"
    archive, content = folder / "test.tar", random.Random(0).randbytes(STORE_BYTES)
    was_spooled, began = archive.exists(), time.monotonic()
    try:
        if not was_spooled:
            with Claim(folder).replacing(archive) as file:
                write_archive({"test": lambda output: output.write(content)}, file)
            if slot.under_htcondor() and not staging and not slot.earlier_starts():
                os._exit(EXIT_CHECKPOINT)  # HTCondor spools the archive, and starts this script again
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch:
            extract_archive(archive, Path(scratch, "copy"))
            if Path(scratch, "copy/test").read_bytes() != content:
                raise MachineError(f"{archive} came back with other content.")
    except OSError as error:
        raise UserError(
            f"Cannot keep a checkpoint in {folder}: {error.strerror}. Check staging= and its quota."
        ) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if was_spooled:
        return f"HTCondor spooled {size(STORE_BYTES)} and restarted the job."
    seconds = time.monotonic() - began
    return f"{size(STORE_BYTES)} went to {'staging' if staging else 'results/'} and back in {seconds:.1f} s."


def resume(run: str, folder: Path) -> str:
    step = evict_and_resume(f"{run}-{secrets.token_hex(4)}", folder)
    return f"train.py saved on SIGTERM at step {step} of {STEPS}, and resumed to the bytes of an unbroken run."


def gpu() -> str:
    import torch

    from htctune.job.machine.device import usable_gpu

    if not usable_gpu():
        return "None is in use: this test ran on the CPU, and proves nothing about a GPU."
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    facts = f"capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**20:,.0f} MB, CUDA {torch.version.cuda}"
    return f"{max(slot.assigned_gpus(), 1)} x {gpu.name}, {facts}"


def precision() -> str:
    import torch

    from htctune.models.precision import detect_hardware

    hardware = detect_hardware({}, None)
    exact = torch.randn(512, 512, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rounded = exact.to("cuda" if hardware.has_gpu else "cpu", hardware.dtype)
    expected, found = exact @ exact, (rounded @ rounded).cpu()
    error = float((found - expected).norm() / expected.norm())
    text = f"{hardware.precision}, in which a matrix product is off by {error:.2%}."
    if not error <= PRODUCT_TOLERANCE:
        raise MachineError(f"{text} Rounding cannot explain that.")
    return text


def step(task: str, folder: Path) -> str:
    from htctune.models.precision import detect_hardware
    from htctune.selftest.step_comparison import compare_with_trainer

    hardware = detect_hardware({}, None)
    found = compare_with_trainer(task, hardware, folder / task)
    text = f"Against a plain Trainer, the loss differs by {found.loss:.2%} and the gradient by {found.gradient:.2%}."
    tolerance = STEP_TOLERANCE[hardware.precision]
    if not (found.loss <= tolerance and found.gradient <= tolerance):
        raise MachineError(f"{text} Rounding in {hardware.precision} explains up to {tolerance:.0%}.")
    speed = f"Our step takes {1000 * found.seconds:.0f} ms, and Trainer's {1000 * found.plain_seconds:.0f}."
    return f"{text} {speed} Our micro-batches are {'flat' if found.is_flat else 'padded'}."
