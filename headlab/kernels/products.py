"""Matrix products over listed rows, for one episode inside a kernel and for a batch from Python.

A `table` is a padded float32 [n, width], and `rows` are int32 row numbers in it.
"""

import numpy as np
from numpy import ndarray

from cache.compiling import kernel, subroutine
from headlab.kernels.buffers import buffer
from headlab.kernels.simd import LANES, WIDE, load, maximum, splat, store, total
from headlab.kernels.tiles import HEIGHT, WIDTH, blend_tile, dot_tile

PANEL = 130  # right rows that stay in the second-level cache while all left rows pass
BROAD = 4 if WIDE else 2
_first_dots, _later_dots = dot_tile(fetch_ahead=True), dot_tile(fetch_ahead=False)
_broad, _double, _narrow = (blend_tile(HEIGHT, registers) for registers in (BROAD, 2, 1))
_broad_line, _narrow_line = blend_tile(1, 4), blend_tile(1, 1)


@subroutine
def dots_into(
    out: ndarray, left: ndarray, left_rows: ndarray, right: ndarray, right_rows: ndarray
) -> None:
    for panel in range(0, len(right_rows), PANEL):
        for i in range(0, len(left_rows), HEIGHT):
            for j in range(panel, min(panel + PANEL, len(right_rows)), WIDTH):
                if i == 0:
                    _first_dots(out, left, left_rows, i, right, right_rows, j)
                else:
                    _later_dots(out, left, left_rows, i, right, right_rows, j)


@subroutine
def blend_into(out: ndarray, weights: ndarray, table: ndarray, rows: ndarray) -> None:
    column = 0
    while column < out.shape[1]:
        left = (out.shape[1] - column) // LANES
        for i in range(0, len(out), HEIGHT):
            if left >= BROAD:
                _broad(out, weights, i, table, rows, column)
            elif left >= 2:
                _double(out, weights, i, table, rows, column)
            else:
                _narrow(out, weights, i, table, rows, column)
        column += LANES * (BROAD if left >= BROAD else min(left, 2))


@subroutine
def blend_line(out: ndarray, weights: ndarray, table: ndarray, rows: ndarray) -> None:
    """`blend_into` for an `out` of one row."""
    broad = out.shape[1] - out.shape[1] % (4 * LANES)
    for column in range(0, broad, 4 * LANES):
        _broad_line(out, weights, 0, table, rows, column)
    for column in range(broad, out.shape[1], LANES):
        _narrow_line(out, weights, 0, table, rows, column)


@kernel
def _dots(out: ndarray, left: ndarray, left_rows: ndarray, right: ndarray, rows: ndarray) -> None:
    for episode in range(len(out)):
        dots_into(out[episode], left, left_rows[episode], right, rows[episode])


def dots(left: ndarray, left_rows: ndarray, right: ndarray, right_rows: ndarray) -> ndarray:
    """Each episode's left rows [B, m] times its right rows [B, q]: a padded [B, m, q]."""
    out = buffer(*left_rows.shape, right_rows.shape[1])
    _dots(out, left, left_rows, right, right_rows)
    return out


@kernel
def _gram(out: ndarray, table: ndarray, all_rows: ndarray) -> None:
    for episode in range(len(out)):
        products, rows = out[episode], all_rows[episode]
        for panel in range(0, len(rows), PANEL):
            for i in range(0, min(panel + PANEL, len(rows)), HEIGHT):
                for j in range(max(panel, i), min(panel + PANEL, len(rows)), WIDTH):
                    if i == 0:
                        _first_dots(products, table, rows, i, table, rows, j)
                    else:
                        _later_dots(products, table, rows, i, table, rows, j)
        for strip in range(0, len(rows), LANES):
            for i in range(strip + 1, len(rows)):
                for j in range(strip, min(strip + LANES, i)):
                    products[np.uintp(i), np.uintp(j)] = products[np.uintp(j), np.uintp(i)]


def gram(table: ndarray, rows: ndarray) -> ndarray:
    """`dots` of rows with themselves, at half the cost."""
    out = buffer(*rows.shape, rows.shape[1])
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


@kernel
def _class_means(
    out: ndarray, squares: ndarray, table: ndarray, rows: ndarray, bounds: ndarray, share: ndarray
) -> None:
    for episode in range(len(out)):
        for way in range(out.shape[1]):
            members = rows[episode][bounds[episode, way] : bounds[episode, way + 1]]
            for place in range(len(members)):
                share[0, place] = 1 / len(members)
            mean = out[episode][way : way + 1]
            blend_line(mean, share, table, members)
            square = splat(0.0)
            for column in range(0, out.shape[2], LANES):
                square += load(mean, 0, column) * load(mean, 0, column)
            squares[episode, way] = total(square)


def class_means(table: ndarray, rows: ndarray, bounds: ndarray) -> tuple[ndarray, ndarray]:
    """The means [B, ways, width] of the rows between `bounds` [B, ways + 1], and their squares."""
    means = buffer(len(rows), bounds.shape[1] - 1, table.shape[1])
    squares = np.empty(means.shape[:2], np.float32)
    _class_means(means, squares, table, rows, bounds, buffer(1, rows.shape[1]))
    return means, squares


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
