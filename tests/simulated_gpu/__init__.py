"""A simulated GPU, on which the real scripts compute real values.

Every tensor stays on the CPU, but those that were moved to "cuda" say so, count against the GPU's memory, and refuse
to meet the others. It shows nothing of real kernels, speed, fragmentation, NCCL or FSDP.
"""

from dataclasses import dataclass
from importlib.util import find_spec

from htctune.sizes import CUDA_OVERHEAD
from tests.simulated_gpu import autocast, driver, flash_attention, memory, placement


@dataclass
class SimulatedGPU:
    """A hook for `Job.start`. It cannot be undone, so it belongs in a process of its own."""

    capabilities: str  # such as "7.5", or "8.0 7.5" for a machine with two GPUs
    free_bytes: float = 20e9  # for tensors, beside what CUDA itself takes

    def install(self):
        if find_spec("bitsandbytes"):
            import bitsandbytes  # noqa: F401 (once it sees a GPU, it would not load its kernels for the CPU)
        driver.install(self.capabilities.split(), total_memory=int(self.free_bytes + CUDA_OVERHEAD))
        memory.install(self.free_bytes)
        placement.install()
        autocast.install()
        flash_attention.install()
