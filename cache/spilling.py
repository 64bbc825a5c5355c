"""Arrays that may be larger than memory."""

import math
import tempfile
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from cache.errors import HeadlabError

MOST_BYTES_IN_MEMORY = 1 << 30


def gather(pieces: Iterable[np.ndarray], shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Join pieces along the first axis: in memory, or past a gigabyte in a scratch file."""
    if math.prod(shape) * np.dtype(dtype).itemsize > MOST_BYTES_IN_MEMORY:
        return spill(pieces).view(dtype).reshape(shape)
    whole, start = np.empty(shape, dtype), 0
    for piece in pieces:
        whole[start : start + len(piece)] = piece
        start += len(piece)
    return whole[:start].reshape(shape)  # as above, too few rows raise ValueError


def spill(pieces: Iterable[np.ndarray | bytes]) -> np.ndarray:
    """The pieces' bytes as uint8 [n], mapped from a file that goes when the process does."""
    with tempfile.TemporaryFile(buffering=0) as scratch:
        for piece in pieces:
            # Written, not mapped: a full disk kills a process that writes through a map.
            left = memoryview(piece if isinstance(piece, bytes) else piece.tobytes())
            try:
                while left:
                    left = left[scratch.write(left) :]
            except OSError as error:
                raise HeadlabError(
                    f"Cannot write a scratch file in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room."
                ) from None
        if not scratch.tell():
            return np.empty(0, np.uint8)
        return np.asarray(np.memmap(scratch, np.uint8, mode="c"))
