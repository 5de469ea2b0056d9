"""Answers what torch and the libraries ask about the machine's GPUs, and lets Gloo stand in for NCCL."""

import os
import sys
from types import SimpleNamespace

import torch

KERNELS = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


class Driver:
    """Each public method replaces the function of that name in torch.cuda."""

    def __init__(self, capabilities, total_memory):
        self._capabilities, self._total_memory = capabilities, total_memory
        self._current, self._is_initialized = 0, False

    def is_available(self):
        return True

    def device_count(self):
        return len(self._capabilities)

    def get_arch_list(self):
        return KERNELS

    def is_bf16_supported(self, including_emulation=True):
        return including_emulation or self.get_device_capability() >= (8, 0)

    def is_initialized(self):
        """As with the real one, any question about a particular GPU starts CUDA."""
        return self._is_initialized

    def current_device(self):
        self._is_initialized = True
        return self._current

    def set_device(self, device):
        self._current = self._index_of(device)

    def get_device_properties(self, device=None):
        capability = self._capabilities[self._index_of(device)]
        major, minor = map(int, capability.split("."))
        return SimpleNamespace(
            name=f"Simulated {capability}", major=major, minor=minor, total_memory=self._total_memory
        )

    def get_device_name(self, device=None):
        return self.get_device_properties(device).name

    def get_device_capability(self, device=None):
        properties = self.get_device_properties(device)
        return properties.major, properties.minor

    def mem_get_info(self, device=None):
        return self._total_memory, self._total_memory

    def _index_of(self, device):
        current = self.current_device()
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return current if index is None else index


def install(capabilities, total_memory):
    driver = Driver(capabilities, total_memory)
    for name in vars(Driver):
        if not name.startswith("_"):
            setattr(torch.cuda, name, getattr(driver, name))
    # A new function for each name, since torch tells them apart by their identity.
    for name in ("empty_cache", "synchronize", "memory_allocated", "memory_reserved"):
        setattr(torch.accelerator, name, lambda *_, **__: 0)
        setattr(torch.cuda, name, lambda *_, **__: 0)
    torch.cuda.manual_seed_all = lambda _: None  # the CPU's generator draws for both
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda._lazy_init = lambda: driver.current_device()
    torch.accelerator.current_device_index = lambda: driver.current_device()
    torch.accelerator.current_accelerator = _current_accelerator
    torch.version.cuda = "12.6"

    init_process_group = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda *_, **__: init_process_group("gloo")
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # the simulation does not reach into other threads


def _current_accelerator(*_, **__):
    """torch's own modules would go on to ask for streams, which a build for the CPU does not have."""
    caller = sys._getframe(1).f_globals["__name__"]
    return None if caller.startswith("torch.") else torch.device("cuda")
