"""A setting of the C allocator, on which the speed of large tensors depends."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, only to fault them in again.

    This changes the whole process, so only commands and benchmarks call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for setting in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)
