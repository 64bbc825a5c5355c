"""Coaxing the C allocator, on which the speed of large arrays depends."""

import ctypes
import platform
from functools import cache


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, only to fault them in again.

    This changes the whole process, so only commands and benchmarks call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for setting in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)


@cache
def recycle_arrays() -> None:
    """The same for arrays of up to 30 MB, with no setting changed.

    glibc keeps freed blocks up to the size of the largest that it has seen freed, within 32 MB.
    """
    bytes(30 << 20)
