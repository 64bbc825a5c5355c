"""Arithmetic on the rows and columns of padded matrices, for use inside kernels.

Scores lie with a row for each class and a column for each image, so one register holds one
class's scores for `LANES` images, and a softmax over the classes needs no shuffling.
"""

import numpy as np
from numpy import ndarray

from cache.compiling import subroutine
from headlab.kernels.elementary import exp
from headlab.kernels.simd import LANES, Vector, load, maximum, splat, store, total


@subroutine
def dot(left: ndarray, i: int, right: ndarray, j: int) -> float:
    """`left[i] @ right[j]`."""
    sums = splat(0.0)
    for column in range(0, left.shape[1], LANES):
        sums += load(left, i, column) * load(right, j, column)
    return total(sums)


@subroutine
def mix(out: ndarray, i: int, keep: float, other: ndarray, j: int, add: float) -> None:
    """`out[i] = keep * out[i] + add * other[j]`."""
    for column in range(0, out.shape[1], LANES):
        store(out, i, column, keep * load(out, i, column) + add * load(other, j, column))


@subroutine
def rescale(out: ndarray, i: int, source: ndarray, j: int, scale: float, shift: float) -> None:
    """`out[i] = scale * source[j] + shift`."""
    for column in range(0, out.shape[1], LANES):
        store(out, i, column, scale * load(source, j, column) + shift)


@subroutine
def softmax_at(chances: ndarray, logits: ndarray, column: int) -> Vector:
    """The softmax down one register of columns, and its denominator.

    `logits` is left shifted so that its largest is 0. It may be `chances` itself.
    """
    top, mass = splat(-np.inf), splat(0.0)
    for way in range(len(logits)):
        top = maximum(top, load(logits, way, column))
    for way in range(len(logits)):
        shifted = load(logits, way, column) - top
        power = exp(shifted)
        store(logits, way, column, shifted)
        store(chances, way, column, power)
        mass += power
    share = 1 / mass
    for way in range(len(logits)):
        store(chances, way, column, load(chances, way, column) * share)
    return mass


@subroutine
def softmax(chances: ndarray, logits: ndarray) -> None:
    for column in range(0, logits.shape[1], LANES):
        softmax_at(chances, logits, column)
