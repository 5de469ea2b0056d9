"""Checks the device that the pool handed out, and sets torch up for it."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from accelerate.utils import check_cuda_p2p_ib_support

from htctune.errors import MachineError
from htctune.job.machine import ranks, slot


def has_bf16() -> bool:
    """Tells whether all of the job's GPUs have bf16, since its processes must train in one precision.

    torch.cuda.is_bf16_supported() would count emulation too.
    """
    return all(torch.cuda.get_device_capability(index) >= (8, 0) for index in _gpu_indices())


def _gpu_indices() -> range:
    """Returns the indices of the job's GPUs.

    A job has one machine, and each of its processes takes the GPU that has its number.
    """
    return range(min(ranks.count(), torch.cuda.device_count()))


def usable_gpu() -> bool:
    """Tells whether there is a GPU, and tests it. One that was assigned and does not work is the machine's fault."""
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if found < slot.assigned_gpus() and slot.must_use_gpu():
        raise MachineError(
            f"The slot has {slot.assigned_gpus()} GPU(s) assigned, but torch {torch.__version__} can use "
            f"{found}. The driver or the GPU is broken, or this torch was built without CUDA."
        )
    if not found:
        keep_ranks_on_the_cpu()
        return False

    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    name, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    built = sorted(divmod(int(number), 10) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list())))
    # Kernels run on later GPUs of their own generation.
    if built and not any(kernel <= capability and kernel[0] == capability[0] for kernel in built):
        lowest, highest, own = (".".join(map(str, pair)) for pair in (built[0], built[-1], capability))
        raise MachineError(
            f"The GPU {name} has capability {own}, but this torch supports {lowest} to {highest}. "
            "See docs/image.md for a build that fits."
        )
    try:
        # The backward pass runs in a thread of its own. Its cuBLAS takes memory now, while there is some.
        ones = torch.ones(8, 8, device="cuda").requires_grad_()
        total = (ones @ ones).sum()
        total.backward()
        total.item()
    except RuntimeError as error:
        raise MachineError(f"The GPU {name} fails a small test: {str(error).splitlines()[0]}") from None
    if not check_cuda_p2p_ib_support():  # accelerate would refuse such a machine, even for a job with one GPU
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
    return True


def keep_ranks_on_the_cpu() -> None:
    if ranks.count() > 1:
        os.environ["ACCELERATE_USE_CPU"] = "true"
        _accept_numbered_cpu()


@cache  # it can be registered only once
def _accept_numbered_cpu() -> None:
    """Lets torch load tensors to "cpu:0", where transformers 5.17 puts the optimizer if there are several processes."""
    torch.serialization.register_package(11, lambda _: None, lambda data, place: data if place == "cpu:0" else None)


@contextmanager
def tuned_for_slot(deterministic: bool) -> Iterator[None]:
    """Makes torch use the slot's cores inside the block and, if asked, only deterministic kernels."""
    options: Any = torch.utils.deterministic
    threads, fills_memory = torch.get_num_threads(), options.fill_uninitialized_memory
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.set_num_threads(slot.cpus())
    if deterministic:
        torch.use_deterministic_algorithms(True)
        options.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if deterministic:
            torch.use_deterministic_algorithms(was_deterministic, warn_only=only_warned)
            options.fill_uninitialized_memory = fills_memory


@contextmanager
def moved_off_the_gpu(model: torch.nn.Module) -> Iterator[None]:
    """Moves the model to the CPU inside the block, to make room for another copy of it."""
    device = next(model.parameters()).device
    if device.type != "cuda":
        yield
        return
    model.to("cpu")
    torch.cuda.empty_cache()
    yield
    gc.collect()
    model.to(device)


def device_name(device: torch.device) -> str:
    """Names the job's devices. The name is the same in all of its processes."""
    names = list(map(torch.cuda.get_device_name, _gpu_indices())) if device.type == "cuda" else [device.type.upper()]
    if len(set(names)) > 1:
        return " + ".join(names)
    return names[0] if ranks.count() == 1 else f"{ranks.count()} x {names[0]}"
