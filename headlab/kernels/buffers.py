"""Arrays as the kernels want them: float32, aligned, and padded to whole registers."""

import math
from functools import lru_cache

import numpy as np

PADDING = 16  # numbers in a cache line, and in the widest register


def padded(width: int) -> int:
    return -(-width // PADDING) * PADDING


def buffer(*shape: int) -> np.ndarray:
    """An array whose last axis is `shape[-1]` unset numbers, then zeros up to `padded` of that."""
    *leading, width = shape
    size = math.prod(leading) * padded(width)
    memory = np.empty(size + 2 * PADDING, np.float32)
    start = -(memory.ctypes.data // 4) % PADDING
    memory[start + size :] = 0  # the SVM's unaligned loads may overhang the end
    array = memory[start : start + size].reshape(*leading, padded(width))
    if width % PADDING:
        array[..., width:] = 0
    return array


def pad(values: np.ndarray) -> np.ndarray:
    """`values` as a `buffer`: the same array, if it already is like one."""
    if values.dtype == np.float32 and values.flags.carray and not values.shape[-1] % PADDING:
        return values
    array = buffer(*values.shape)
    array[..., : values.shape[-1]] = values
    return array


@lru_cache(maxsize=32)
def _counting(episodes: int, rows: int) -> np.ndarray:
    return np.arange(episodes * rows, dtype=np.int32).reshape(episodes, rows)


def as_rows(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix for each episode, as one table and each episode's row numbers in it."""
    return matrices.reshape(-1, matrices.shape[2]), _counting(*matrices.shape[:2])
