"""Matrix products over listed rows, for one episode inside a kernel and for a batch from Python.

A `table` is a padded float32 [n, width], and `rows` are int32 row numbers in it.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from cache.compiling import kernel, subroutine
from headlab.kernels.buffers import PADDING, as_rows, buffer, padded
from headlab.kernels.lines import dot, rescale
from headlab.kernels.simd import LANES, WIDE, load, maximum, splat, store
from headlab.kernels.tiles import BROAD, HEIGHT, WIDTH, blend_tile, dot_tile, transpose_tile

PANEL_NUMBERS = 2**16
DEPTH = 256  # the rows of a blend that stay in a cache while all its tiles pass
BAND = 20 * HEIGHT  # the rows of a tall product that are finished together
MAX_TRANSPOSED = 2**22  # numbers in the copy of long rows that each thread may hold
LEAD = 5  # how many rows ahead to fetch
_dot_tile, _gram_tile = dot_tile(mirrored=False), dot_tile(mirrored=True)
_broad, _double, _narrow = (blend_tile(HEIGHT, registers) for registers in (BROAD, 2, 1))
_broad_line, _narrow_line = blend_tile(1, 4), blend_tile(1, 1)


@subroutine
def _at(rows: ndarray, place: int) -> int:
    return np.uint32(rows[np.uint64(min(place, len(rows) - 1))])  # type: ignore[return-value]


@subroutine
def _panel(table: ndarray) -> int:
    """How many right rows stay in the second-level cache while all left rows pass."""
    return HEIGHT * WIDTH * max(1, PANEL_NUMBERS // (HEIGHT * WIDTH * table.shape[1]))


@subroutine
def _dots_ahead(
    out: ndarray,
    left: ndarray,
    left_rows: ndarray,
    right: ndarray,
    right_rows: ndarray,
    upcoming: tuple[ndarray, ndarray, ndarray],
) -> None:
    """`upcoming` is the next episode's support table and rows, and its right rows."""
    table, supports, next_right_rows = upcoming
    turn, span = 0, _panel(right)
    for panel in range(0, len(right_rows), span):
        for i in range(0, len(left_rows), HEIGHT):
            for j in range(panel, min(panel + span, len(right_rows)), WIDTH):
                source, rows, k = table, supports, turn  # then, given time, its right rows too
                if k >= len(supports) and len(left_rows) > HEIGHT:
                    source, rows, k = right, next_right_rows, k - len(supports)
                later = source[_at(rows, k)], source[_at(rows, k + 1)]
                turn += 2
                if i:
                    _dot_tile(out, left, left_rows, i, right, right_rows, j, later)
                    continue
                rows, k = right_rows, j + LEAD
                if k >= len(right_rows):
                    rows, k = next_right_rows, k - len(right_rows)
                soon = right[_at(rows, k)], right[_at(rows, k + 1)], right[_at(rows, k + 2)]
                ahead = later + soon + (right[_at(rows, k + 3)], right[_at(rows, k + 4)])
                _dot_tile(out, left, left_rows, i, right, right_rows, j, ahead)


@subroutine
def dots_into(
    out: ndarray, left: ndarray, left_rows: ndarray, right: ndarray, right_rows: ndarray
) -> None:
    _dots_ahead(out, left, left_rows, right, right_rows, (left, left_rows, right_rows))


@subroutine
def blend_into(out: ndarray, weights: ndarray, table: ndarray, rows: ndarray) -> None:
    for start in range(0, max(len(rows), 1), DEPTH):
        column, part = 0, (start, min(start + DEPTH, len(rows)))
        while column < out.shape[1]:
            left = (out.shape[1] - column) // LANES
            for i in range(0, len(out), HEIGHT):
                if left >= BROAD:
                    _broad(out, weights, i, table, rows, column, part)
                elif left >= 2:
                    _double(out, weights, i, table, rows, column, part)
                else:
                    _narrow(out, weights, i, table, rows, column, part)
            column += LANES * (BROAD if left >= BROAD else min(left, 2))


@subroutine
def blend_line(out: ndarray, weights: ndarray, table: ndarray, rows: ndarray) -> None:
    """`blend_into` for an `out` of one row."""
    broad = out.shape[1] - out.shape[1] % (4 * LANES)
    for column in range(0, broad, 4 * LANES):
        _broad_line(out, weights, 0, table, rows, column, (0, len(rows)))
    for column in range(broad, out.shape[1], LANES):
        _narrow_line(out, weights, 0, table, rows, column, (0, len(rows)))


@subroutine
def transpose_into(out: ndarray, table: ndarray, rows: ndarray) -> None:
    for j in range(0, out.shape[1], LANES):
        for i in range(0, len(out), LANES):
            transpose_tile(out, i, table, rows, j)


@kernel
def _gather(out: ndarray, table: ndarray, rows: ndarray) -> None:
    for place in range(len(rows)):
        for column in range(0, table.shape[1], LANES):
            store(out, place, column, load(table, rows[place], column))


def gather(table: ndarray, rows: ndarray) -> ndarray:
    """`table[rows]`, for rows that are known to be in range."""
    out = buffer(rows.size, table.shape[1])
    _gather(out, table, rows.ravel())
    return out.reshape(*rows.shape, -1)


def _product_buffer(height: int, right_rows: ndarray) -> ndarray:
    """Its kernel clears the padding, as each episode's part comes into the cache."""
    return buffer(len(right_rows), height, padded(right_rows.shape[1]))


@subroutine
def _clear_padding(out: ndarray) -> None:
    for row in range(len(out)):
        for column in range(out.shape[1] - PADDING, out.shape[1], LANES):
            store(out, row, column, splat(0.0))


@kernel
def _dots(out: ndarray, left: ndarray, left_rows: ndarray, right: ndarray, rows: ndarray) -> None:
    for episode in range(len(out)):
        then = min(episode + 1, len(out) - 1)
        upcoming = left, left_rows[then], rows[then]
        _clear_padding(out[episode])
        _dots_ahead(out[episode], left, left_rows[episode], right, rows[episode], upcoming)


def _repays_transposing(left_rows: int, right_rows: int, width: int) -> bool:
    """On short rows, a dot product's sum across the lanes costs as much as its multiplying.

    On long ones, AVX2's narrow tile waits for the second-level cache.
    """
    if width <= 128:
        return left_rows >= 20
    return not WIDE and left_rows >= 50 and right_rows * width <= MAX_TRANSPOSED


@kernel
def _transposed_dots(
    out: ndarray, left: ndarray, left_rows: ndarray, right: ndarray, rows: ndarray, work: Any
) -> None:
    gathered, transposed, dimensions = work
    for episode in range(len(out)):
        transpose_into(transposed, right, rows[episode])
        for first in range(0, out.shape[1], BAND):
            band = slice(first, first + BAND)
            _gather(gathered, left, left_rows[episode][band])
            blend_into(out[episode][band], gathered, transposed, dimensions)


def dots(left: ndarray, left_rows: ndarray, right: ndarray, right_rows: ndarray) -> ndarray:
    """Each episode's left rows [B, m] times its right rows [B, q]: a padded [B, m, q]."""
    out, width = _product_buffer(left_rows.shape[1], right_rows), left.shape[1]
    if not _repays_transposing(out.shape[1], right_rows.shape[1], width):
        _dots(out, left, left_rows, right, right_rows)
        return out
    dimensions = np.arange(width, dtype=np.int32)
    work = buffer(min(out.shape[1], BAND), width), buffer(width, out.shape[2]), dimensions
    _transposed_dots(out, left, left_rows, right, right_rows, work)
    return out


@subroutine
def gram_into(out: ndarray, table: ndarray, all_rows: ndarray, episode: int) -> None:
    """One episode's Gram matrix. The next episode's rows are fetched meanwhile."""
    rows, following, turn = all_rows[episode], all_rows[min(episode + 1, len(all_rows) - 1)], 0
    tiles = len(rows) * (len(rows) + WIDTH) // (2 * HEIGHT * WIDTH) + 1
    span = _panel(table)
    for panel in range(0, len(rows), span):
        for i in range(0, min(panel + span, len(rows)), HEIGHT):
            for j in range(max(panel, i), min(panel + span, len(rows)), WIDTH):
                first = turn * len(rows) // tiles  # spread over the tiles, as memory is slow
                ahead = (
                    table[_at(following, first)],
                    table[_at(following, first + (tiles < len(rows)))],
                )
                turn += 1
                _gram_tile(out, table, rows, i, table, rows, j, ahead)


@kernel
def _gram(out: ndarray, table: ndarray, rows: ndarray) -> None:
    for episode in range(len(out)):
        _clear_padding(out[episode])
        gram_into(out[episode], table, rows, episode)


def gram(table: ndarray, rows: ndarray) -> ndarray:
    """`dots` of rows with themselves, at half the cost."""
    out = _product_buffer(rows.shape[1], rows)
    _gram(out, table, rows)
    return out


@kernel
def _blend(out: ndarray, weights: ndarray, table: ndarray, rows: ndarray) -> None:
    for episode in range(len(out)):
        blend_into(out[episode], weights[episode], table, rows[episode])


def blend(weights: ndarray, table: ndarray, rows: ndarray) -> ndarray:
    """Sums of each episode's rows [B, s], by `weights` [B, m, at least s]: [B, m, width]."""
    out = buffer(*weights.shape[:2], table.shape[1])
    _blend(out, weights, table, rows)
    return out


@subroutine
def _means_into(
    means: ndarray, squares: ndarray, table: ndarray, rows: ndarray, bounds: ndarray, share: ndarray
) -> None:
    for way in range(len(means)):
        members = rows[bounds[way] : bounds[way + 1]]
        for place in range(len(members)):
            share[0, place] = 1 / len(members)
        blend_line(means[way : way + 1], share, table, members)
        squares[way] = dot(means, way, means, way)


@kernel
def _class_means(
    out: ndarray, squares: ndarray, table: ndarray, rows: ndarray, bounds: ndarray, share: ndarray
) -> None:
    for episode in range(len(out)):
        _means_into(out[episode], squares[episode], table, rows[episode], bounds[episode], share)


def class_means(table: ndarray, rows: ndarray, bounds: ndarray) -> tuple[ndarray, ndarray]:
    """The means [B, ways, width] of the rows between `bounds` [B, ways + 1], and their squares."""
    means = buffer(len(rows), bounds.shape[1] - 1, table.shape[1])
    squares = np.empty(means.shape[:2], np.float32)
    _class_means(means, squares, table, rows, bounds, buffer(1, rows.shape[1]))
    return means, squares


@kernel
def _mean_dots(out: ndarray, squares: ndarray, support: Any, query: Any, work: Any) -> None:
    (table, rows, bounds), (right, right_rows), (means, classes, share) = support, query, work
    for episode in range(len(out)):
        then = min(episode + 1, len(out) - 1)
        _means_into(means, squares[episode], table, rows[episode], bounds[episode], share)
        upcoming = table, rows[then], right_rows[then]
        _clear_padding(out[episode])
        _dots_ahead(out[episode], means, classes, right, right_rows[episode], upcoming)


def mean_dots(
    table: ndarray, rows: ndarray, bounds: ndarray, right: ndarray, right_rows: ndarray
) -> tuple[ndarray, ndarray]:
    """`dots` of the `class_means`, and their squares, with no mean leaving the nearest cache."""
    ways = bounds.shape[1] - 1
    if _repays_transposing(ways, right_rows.shape[1], table.shape[1]):
        means, squares = class_means(table, rows, bounds)
        return dots(*as_rows(means), right, right_rows), squares
    out = _product_buffer(ways, right_rows)
    squares = np.empty(out.shape[:2], np.float32)
    work = buffer(ways, table.shape[1]), np.arange(ways, dtype=np.int32), buffer(1, rows.shape[1])
    _mean_dots(out, squares, (table, rows, bounds), (right, right_rows), work)
    return out, squares


@kernel
def _class_maxima(out: ndarray, values: ndarray, bounds: ndarray) -> None:
    for episode in range(len(out)):
        for way in range(out.shape[1]):
            for column in range(0, out.shape[2], LANES):
                best = splat(-np.inf)
                for member in range(bounds[episode, way], bounds[episode, way + 1]):
                    best = maximum(best, load(values[episode], member, column))
                store(out[episode], way, column, best)


def class_maxima(values: ndarray, bounds: ndarray) -> ndarray:
    """The largest of `values` [B, s, width] within each class: [B, ways, width]."""
    out = buffer(len(values), bounds.shape[1] - 1, values.shape[2])
    _class_maxima(out, values, bounds)
    return out


@kernel
def _affine(out: ndarray, values: ndarray, terms: ndarray) -> None:
    for row in range(len(out)):
        rescale(out, row, values, row, terms[0, row], terms[1, row])


def affine(values: ndarray, scales: Any, shifts: Any, out: ndarray | None = None) -> ndarray:
    """Each row of `values` [B, m, width] times its scale, plus its shift; both [B, m] or less."""
    out = buffer(*values.shape) if out is None else out
    terms = np.empty((2, *values.shape[:2]), np.float32)
    terms[0], terms[1] = scales, shifts
    _affine(as_rows(out)[0], as_rows(values)[0], terms.reshape(2, -1))
    return out
