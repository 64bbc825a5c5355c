"""The multi-class SVM of Crammer and Singer (2001), by coordinate descent on its dual.

W = shares.T @ support. An image's shares sum to 0; its own class's is at most C, and the others'
at most 0. Each step sets one image's shares to their best values, given all the others.
"""

import numpy as np
from numpy import ndarray

from cache.compiling import kernel, subroutine
from headlab.kernels.buffers import buffer
from headlab.kernels.lines import dot, mix

MAX_SWEEPS = 100_000
WHOLE_EVERY = 6  # most shares stay at their bounds, and the sweeps in between pass over those


@subroutine
def _water_level(heights: ndarray, volume: float) -> float:
    """The level above which `heights` sum to `volume`, found from below (Michelot, 1986)."""
    level, above = -np.inf, len(heights) + 1
    while True:
        count, summed = 0, 0.0
        for height in heights:
            count += height > level
            summed += height if height > level else 0.0
        if count >= above or count == 0:
            return level
        level, above = (summed - volume) / count, count


@subroutine
def _reshuffle(order: ndarray, state: int) -> int:
    """A fixed order of visits is very slow on rows that all point much the same way."""
    for place in range(1, len(order)):
        state = (state * 1664525 + 1013904223) & 0xFFFFFFFF
        other = state * (place + 1) >> 32
        order[place], order[other] = order[other], order[place]
    return state


@kernel
def _fit(
    all_shares: ndarray,
    table: ndarray,
    rows: ndarray,
    labels: ndarray,
    settings: tuple[float, float, int, bool],
    room: tuple[ndarray, ndarray, ndarray, ndarray],
) -> bool:
    c, tolerance, max_sweeps, dual = settings
    all_sums, heights, ways, order = room
    for episode in range(len(rows)):
        # In the dual form `sums` holds the support's scores, and in the primal form W.
        shares, sums, state, settled = all_shares[episode], all_sums[episode], 0, False
        for place in range(len(order)):
            order[place] = place
        for sweep in range(max_sweeps):
            whole = settled or sweep % WHOLE_EVERY == 0 or sweep == 1
            state, settled = _reshuffle(order, state), True
            for image in order:
                row, label, count = np.intp(rows[episode, image]), labels[episode, image], 0
                for way in range(len(ways)):
                    ways[count] = way
                    count += whole or shares[image, way] < c * (way == label)
                highest, lowest = -np.inf, np.inf
                for place in range(count if count > 1 else 0):
                    way = ways[place]
                    score = sums[way, image] if dual else dot(sums, way, table, row)
                    slope = np.float64(score) + (way != label)
                    slack = c * (way == label) - shares[image, way]
                    highest = max(highest, slope)
                    lowest = min(lowest, slope if slack > 0 else np.inf)
                    heights[place] = slope + slack  # the image has unit length
                if highest - lowest < tolerance:
                    continue
                level, settled = _water_level(heights[:count], c), False
                for place in range(count):
                    way = ways[place]
                    share = c * (way == label) - max(heights[place] - level, 0.0)
                    if share != shares[image, way]:
                        change = np.float32(share - shares[image, way])
                        mix(sums, way, np.float32(1), table, row, change)
                        shares[image, way] = share
            if settled and whole:
                break
        else:
            return False
    return True


def fit_shares(
    table: ndarray, rows: ndarray, labels: ndarray, ways: int, c: float, *, dual: bool
) -> tuple[ndarray, bool]:
    """Shares [B, S, ways] from rows of Gram matrices or features, and whether all converged."""
    episodes, supports = rows.shape
    shares, sums = np.zeros((episodes, supports, ways)), buffer(episodes, ways, table.shape[1])
    sums[:] = 0
    # Scores grow with C and the shots until they reach the margin, and their rounding with them.
    tolerance = min(1e-5 * c * min(supports / ways, 10), 1e-4)
    room = sums, np.empty(ways), np.empty(ways, np.intp), np.empty(supports, np.intp)
    return shares, _fit(shares, table, rows, labels, (c, tolerance, MAX_SWEEPS, dual), room)
