"""Tells glibc what to do with freed memory. Other allocators are left as they are."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Stop glibc handing activations back to the kernel, only to fault them in again at the next update."""
    if _GLIBC:
        trim_threshold, mmap_threshold = -1, -3
        _GLIBC.mallopt(trim_threshold, 256 << 20)
        _GLIBC.mallopt(mmap_threshold, 32 << 20)


def return_freed_memory() -> None:
    """glibc would keep what small arrays have freed for other small arrays."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
