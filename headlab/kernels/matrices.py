"""Arithmetic on whole padded matrices, for use inside kernels."""

import numpy as np
from numpy import ndarray

from cache.compiling import subroutine
from headlab.kernels.simd import LANES, load, splat, store, total


@subroutine
def inner(first: ndarray, second: ndarray) -> float:
    running = splat(0.0)
    for row in range(len(first)):
        for column in range(0, first.shape[1], LANES):
            running += load(first, row, column) * load(second, row, column)
    return np.float64(total(running))


@subroutine
def combine(out: ndarray, keep: float, other: ndarray, add: float) -> None:
    """out = keep * out + add * other."""
    for row in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            store(out, row, column, keep * load(out, row, column) + add * load(other, row, column))


@subroutine
def clear(out: ndarray) -> None:
    for row in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            store(out, row, column, splat(0.0))


@subroutine
def row_sum(matrix: ndarray, row: int) -> float:
    running = splat(0.0)
    for column in range(0, matrix.shape[1], LANES):
        running += load(matrix, row, column)
    return total(running)


@subroutine
def centre_rows(matrix: ndarray, present: ndarray, samples: int) -> None:
    """`present` [1, width] is 1 in the first `samples` columns, and 0 in the padding."""
    for row in range(len(matrix)):
        mean = row_sum(matrix, row) / np.float32(samples)
        for column in range(0, matrix.shape[1], LANES):
            store(matrix, row, column, load(matrix, row, column) - mean * load(present, 0, column))
