"""Sets glibc's memory allocator up for large tensors. These settings change no result, and cannot be taken back."""

import ctypes
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory, which saves time.

    By default, it hands each large tensor back, and the kernel must clear new pages for the next.
    """
    _set(M_MMAP_MAX, 0)
    _set(M_TRIM_THRESHOLD, 2**31 - 1)


def hand_memory_back() -> None:
    """Makes glibc hand freed memory back.

    Weights that are dequantized or gathered for a moment would leave holes as large as the model.
    """
    _set(M_MMAP_THRESHOLD, 2**20)


def _set(option: int, value: int) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(option, value)
