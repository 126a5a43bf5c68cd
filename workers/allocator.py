"""Tuning the C library's memory allocator for large batches."""

import ctypes


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, and every new batch then pays for its page faults."""
    mmap_threshold, trim_threshold = -3, -1
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 * 2**20)
        mallopt(trim_threshold, 256 * 2**20)
