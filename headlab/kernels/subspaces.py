"""Distances to the flat through each class's rows, by Gram-Schmidt."""

import math

import numpy as np
from numpy import ndarray

from cache.compiling import kernel
from headlab.kernels.buffers import buffer
from headlab.kernels.lines import dot, mix, rescale
from headlab.kernels.simd import LANES, load, store

SHORTEST = 1e-4  # a direction shorter than this is rounding, left by a repeated or collinear row
ONE, ZERO = np.float32(1), np.float32(0)


@kernel
def _frames(
    out: ndarray,
    squares: ndarray,
    slots: ndarray,
    table: ndarray,
    spare: ndarray,
    rows: ndarray,
    bounds: ndarray,
) -> None:
    for episode in range(len(out)):
        frames = out[episode]
        for way in range(squares.shape[1]):
            members = rows[episode][bounds[episode, way] : bounds[episode, way + 1]]
            foot, stop = slots[episode, way], slots[episode, way + 1]
            for slot in range(foot, stop):
                source = table if slot - foot < len(members) else spare
                rescale(
                    frames, slot, source, np.intp(members[(slot - foot) % len(members)]), ONE, ZERO
                )
                if slot > foot:
                    mix(frames, slot, ONE, frames, foot, -ONE)
            for slot in range(foot + 1, stop):
                length = math.sqrt(dot(frames, slot, frames, slot))
                rescale(
                    frames, slot, frames, slot, ONE / length if length > SHORTEST else ZERO, ZERO
                )
                for later in range(slot + 1, stop + 1):
                    other = later if later < stop else foot
                    mix(frames, other, ONE, frames, slot, -dot(frames, other, frames, slot))
            squares[episode, way] = dot(frames, foot, frames, foot)


def frames(
    table: ndarray, spare: ndarray, rows: ndarray, bounds: ndarray
) -> tuple[ndarray, ndarray, ndarray]:
    """Each class's flat, as its point nearest the origin and then its orthonormal directions.

    A class of one row takes its second from `spare`. Returns the frames [B, m, width], the
    points' squared lengths [B, ways], and where each class's frame starts [B, ways + 1].
    """
    slots = np.zeros(bounds.shape, np.intp)
    slots[:, 1:] = np.maximum(np.diff(bounds), 2).cumsum(1)
    out = buffer(len(rows), int(slots.max()), table.shape[1])
    out[np.arange(out.shape[1]) >= slots[:, -1:]] = 0
    squares = np.empty((len(rows), bounds.shape[1] - 1), np.float32)
    _frames(out, squares, slots, table, spare, rows, bounds)
    return out, squares, slots


@kernel
def _closeness(out: ndarray, coordinates: ndarray, squares: ndarray, slots: ndarray) -> None:
    for episode in range(len(out)):
        for way in range(out.shape[1]):
            foot = slots[episode, way]
            for column in range(0, out.shape[2], LANES):
                near = 2 * load(coordinates[episode], foot, column) - (1 + squares[episode, way])
                for slot in range(foot + 1, slots[episode, way + 1]):
                    along = load(coordinates[episode], slot, column)
                    near += along * along
                store(out[episode], way, column, near)


def closeness(coordinates: ndarray, squares: ndarray, slots: ndarray) -> ndarray:
    """Minus the squared distances [B, ways, Q padded], from frames times unit-length queries."""
    out = buffer(*squares.shape, coordinates.shape[2])
    _closeness(out, coordinates, squares, slots)
    return out
