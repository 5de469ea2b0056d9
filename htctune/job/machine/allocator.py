"""Tells glibc's memory allocator to save memory. That changes no result, and cannot be taken back."""

import ctypes
import sys

M_MMAP_THRESHOLD = -3  # from malloc.h


def hand_memory_back() -> None:
    """Frees large tensors at once. Weights that are dequantized or gathered would leave holes as large as the model."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(M_MMAP_THRESHOLD, 2**20)
