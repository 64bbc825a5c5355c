"""How every Numba kernel is compiled."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba

from cache.fingerprints import fingerprint

SETTINGS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, to run without the GIL, and keep the machine code on disk.

    Kernels allocate nothing, so they go without Numba's reference counts, which threads that
    share an array would fight over.
    """
    # Numba's cache misses edits to callees in other files, but its file names follow this name.
    function.__qualname__ += "_" + _folder_digest(Path(inspect.getfile(function)).parent)
    compiled = numba.njit(nogil=True, **SETTINGS)(function)
    with suppress(RuntimeError):  # no folder can be written, as in many containers
        compiled.enable_caching()
    return compiled


def subroutine(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. Its code is cached as part of theirs."""
    uncallable: dict[str, Any] = {"no_cpython_wrapper": True}
    return numba.njit(forceinline=True, **SETTINGS, **uncallable)(function)


@cache
def _folder_digest(folder: Path) -> str:
    return fingerprint([path.read_bytes() for path in sorted(folder.glob("*.py"))])[:8]
