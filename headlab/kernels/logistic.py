"""Multinomial logistic regression by nonlinear conjugate gradients.

It minimises C * cross-entropy + |W|^2 / 2 with a free intercept. The unknown `weights` are W itself
(the primal form) or the coefficients that make W from the support rows (the dual form, which
reads only their Gram matrix). The steps are the same in both; only the inner product differs.
The rows are centred implicitly, which moves no decision and frees the intercept from W.
Matrices are [class, sample] or [class, dimension], so that registers run along samples.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from cache.compiling import kernel, subroutine
from headlab.kernels.buffers import buffer
from headlab.kernels.elementary import exp
from headlab.kernels.products import blend_into, dots_into, gram_into
from headlab.kernels.simd import LANES, if_less, load, maximum, splat, store, total

TOLERANCE = 1e-4  # the objective is strongly convex, so this bounds |W - optimum| / |W|
ROUNDING = 2e-7  # what float32 sums cannot resolve, relative to their terms
MAX_STEPS = 20_000
# The table holds features; or Gram matrices, for which the weights are coefficients; or features,
# whose Gram matrix is made, used and forgotten while one episode's rows are still in the cache.
PRIMAL, DUAL, OWN_GRAM = range(3)


class Fit(NamedTuple):
    weights: ndarray  # [B, ways, width of the table]
    biases: ndarray  # [B, ways]
    converged: ndarray  # [B]


class _Work(NamedTuple):
    present: ndarray  # [1, s]: 1 for a sample, and 0 for padding
    truth: ndarray  # one-hot labels
    logits: ndarray
    chances: ndarray  # their softmax
    errors: ndarray  # chances - truth
    gradient_effect: ndarray  # what a unit step along the gradient does to the logits
    direction_effect: ndarray
    gradient: ndarray  # this and the next three are shaped like the weights
    last_gradient: ndarray
    direction: ndarray
    shares: ndarray
    bias_gradient: ndarray
    bias_newton: ndarray  # the intercepts' gradient over their curvature
    bias_direction: ndarray
    counting: ndarray  # 0, 1, 2, ...
    gram: ndarray


@subroutine
def _inner(first: ndarray, second: ndarray) -> float:
    running = splat(0.0)
    for way in range(len(first)):
        for column in range(0, first.shape[1], LANES):
            running += load(first, way, column) * load(second, way, column)
    return np.float64(total(running))


@subroutine
def _mix(out: ndarray, keep: float, other: ndarray, add: float) -> None:
    """out = keep * out + add * other."""
    for way in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            store(out, way, column, keep * load(out, way, column) + add * load(other, way, column))


@subroutine
def _clear(out: ndarray) -> None:
    for way in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            store(out, way, column, splat(0.0))


@subroutine
def _row_sum(matrix: ndarray, way: int) -> float:
    running = splat(0.0)
    for column in range(0, matrix.shape[1], LANES):
        running += load(matrix, way, column)
    return total(running)


@subroutine
def _centre(matrix: ndarray, present: ndarray, samples: int) -> None:
    for way in range(len(matrix)):
        mean = _row_sum(matrix, way) / np.float32(samples)
        for column in range(0, matrix.shape[1], LANES):
            store(matrix, way, column, load(matrix, way, column) - mean * load(present, 0, column))


@subroutine
def _advance(work: Any, step: float) -> None:
    """Move the logits along the direction, and renew the chances and errors."""
    logits, chances, truth = work.logits, work.chances, work.truth
    for column in range(0, logits.shape[1], LANES):
        top, mass, wrong = splat(-np.inf), splat(0.0), splat(0.0)
        for way in range(len(logits)):
            effect = load(work.direction_effect, way, column) + work.bias_direction[way]
            moved = load(logits, way, column) + step * effect
            store(logits, way, column, moved)
            top = maximum(top, moved)
        for way in range(len(logits)):
            odds = exp(load(logits, way, column) - top)
            store(chances, way, column, odds)
            mass += odds
            wrong += if_less(0.0, load(truth, way, column), 0.0, odds)
        scale = load(work.present, 0, column) / mass
        for way in range(len(logits)):
            chance = load(chances, way, column) * scale
            store(chances, way, column, chance)
            # Summing the wrong classes keeps the digits that chance - 1 would lose.
            error = if_less(0.0, load(truth, way, column), (0.0 - wrong) * scale, chance)
            store(work.errors, way, column, error)


@subroutine
def _loss_derivatives(work: Any) -> tuple[float, float]:
    """The cross-entropy's slope and curvature along the direction."""
    slope, curvature = splat(0.0), splat(0.0)
    for column in range(0, work.logits.shape[1], LANES):
        mean = splat(0.0)
        for way in range(len(work.logits)):
            effect = load(work.direction_effect, way, column) + work.bias_direction[way]
            mean += load(work.chances, way, column) * effect
        for way in range(len(work.logits)):
            effect = load(work.direction_effect, way, column) + work.bias_direction[way] - mean
            slope += load(work.errors, way, column) * effect
            curvature += load(work.chances, way, column) * effect * effect
    return np.float64(total(slope)), np.float64(total(curvature))


@subroutine
def _line_search(work: Any, c: float, slope: float, overlap: float, length: float) -> float:
    """Newton's method along the direction, kept within a bracket. Leaves the logits there.

    `overlap` is <weights, direction>, `length` is <direction, direction>, and `slope` is negative.
    """
    enough, step, low, high = -0.1 * slope, 0.0, 0.0, math.inf
    curvature = _loss_derivatives(work)[1]
    for _ in range(40):
        proposal = step - slope / (length + c * curvature + 1e-300)
        if not low < proposal < high:
            proposal = (low + high) / 2
        _advance(work, proposal - step)
        step = proposal
        loss_slope, curvature = _loss_derivatives(work)
        slope = overlap + step * length + c * loss_slope
        if abs(slope) <= enough:
            break
        low, high = (step, high) if slope < 0 else (low, step)
    return step


@subroutine
def _bias_gradient(work: Any, c: float) -> tuple[float, float, float]:
    """Renew it. Returns its products with its last and new Newton steps, and the largest step."""
    with_last = with_new = farthest = 0.0
    for way in range(len(work.errors)):
        signed, size, curvature = splat(0.0), splat(0.0), splat(1e-30)
        for column in range(0, work.errors.shape[1], LANES):
            error = load(work.errors, way, column)
            miss = maximum(error, 0.0 - error)
            signed, size, curvature = signed + error, size + miss, curvature + miss * (1.001 - miss)
        excess = total(signed)
        if abs(excess) <= ROUNDING * total(size):
            excess = np.float32(0)
        work.bias_gradient[way] = c * excess
        with_last += c * excess * work.bias_newton[way]
        work.bias_newton[way] = excess / total(curvature)
        with_new += c * excess * work.bias_newton[way]
        farthest = max(farthest, abs(work.bias_newton[way]))
    return with_last, with_new, farthest


@subroutine
def _effect(
    out: ndarray, weights: ndarray, table: ndarray, rows: ndarray, dual: bool, work: Any
) -> None:
    """The logits that `weights` give the support."""
    if dual:
        blend_into(out, weights, table, rows)
    else:
        dots_into(out, weights, work.counting[: len(weights)], table, rows)


@subroutine
def _descend(
    weights: ndarray, bias: ndarray, table: ndarray, rows: ndarray, dual: bool, c: float, work: Any
) -> bool:
    gradient, direction, ways = work.gradient, work.direction, len(weights)
    # Multiplying entry by entry with these gives the inner product of the Ws behind the weights.
    gradient_image = work.gradient_effect if dual else gradient
    direction_image = work.direction_effect if dual else direction
    weight_square, last_square = 0.0, math.inf
    for _ in range(MAX_STEPS):
        with_last, bias_square, bias_distance = _bias_gradient(work, c)
        floor = (ROUNDING * c) ** 2 * _inner(work.errors, work.errors)
        _mix(work.last_gradient, 0.0, gradient, 1.0)
        _mix(work.gradient_effect, 0.0, work.errors, c)
        _centre(work.gradient_effect, work.present, len(rows))
        if dual:
            _mix(gradient, 0.0, work.gradient_effect, 1.0)
        else:
            blend_into(gradient, work.gradient_effect, table, rows)
        _mix(gradient, 1.0, weights, 1.0)
        _effect(work.gradient_effect, gradient, table, rows, dual, work)
        _centre(work.gradient_effect, work.present, len(rows))

        square = _inner(gradient, gradient_image)
        doubt = ROUNDING * _inner(gradient, gradient) if dual else 0.0
        allowed = TOLERANCE**2 * weight_square
        if square + doubt <= allowed + floor:
            if bias_distance**2 <= allowed / ways + (5 * ROUNDING) ** 2:
                # Large coefficients that nearly cancel magnify the Gram matrix's rounding.
                return not dual or ROUNDING * _inner(weights, weights) <= TOLERANCE * weight_square
            if square <= floor:  # mere rounding, which must not drown the intercepts' signal
                square = doubt = 0.0
                last_square = math.inf
                _clear(gradient)
                _clear(work.gradient_effect)
        if not square + bias_square > doubt:
            return False  # the Gram matrix has too few digits to go on with

        # Polak-Ribiere, starting afresh where that would not go downhill.
        square += bias_square
        turn = (
            max(0.0, square - with_last - _inner(work.last_gradient, gradient_image)) / last_square
        )
        carried = _inner(direction, gradient_image)
        for way in range(ways):
            carried += work.bias_direction[way] * work.bias_gradient[way]
        if turn * carried > square / 2:
            turn = 0.0
        last_square = square
        _mix(direction, turn, gradient, -1.0)
        _mix(work.direction_effect, turn, work.gradient_effect, -1.0)
        for way in range(ways):
            work.bias_direction[way] = turn * work.bias_direction[way] - work.bias_newton[way]

        overlap, length = _inner(weights, direction_image), _inner(direction, direction_image)
        step = _line_search(work, c, turn * carried - square, overlap, max(length, 0.0))
        _mix(weights, 1.0, direction, step)
        for way in range(ways):
            bias[way] += step * work.bias_direction[way]
        weight_square += step * (2 * overlap + step * length)
    return False


@subroutine
def _solve(
    weights: ndarray,
    bias: ndarray,
    table: ndarray,
    rows: ndarray,
    labels: ndarray,
    dual: bool,
    c: float,
    work: Any,
) -> bool:
    for matrix in (work.truth, work.logits, work.gradient_effect, work.direction_effect):
        _clear(matrix)
    for matrix in (weights, work.gradient, work.last_gradient, work.direction):
        _clear(matrix)
    for way in range(len(bias)):
        bias[way] = work.bias_newton[way] = work.bias_direction[way] = 0
    for sample in range(len(rows)):
        work.truth[labels[sample], sample] = 1
    _advance(work, np.float64(0))
    converged = _descend(weights, bias, table, rows, dual, c, work)
    _effect(work.gradient_effect, weights, table, rows, dual, work)
    for way in range(len(bias)):  # undo the centring
        bias[way] -= _row_sum(work.gradient_effect, way) / len(rows)
    return converged


@kernel
def _fit(
    out: Fit, table: ndarray, rows: ndarray, labels: ndarray, c: float, form: int, work: Any
) -> None:
    for episode in range(len(rows)):
        weights, source, members = out.weights[episode], table, rows[episode]
        if form == OWN_GRAM:
            gram_into(work.gram, table, rows, episode)
            weights, source, members = work.shares, work.gram, work.counting[: len(members)]
        bias, dual = out.biases[episode], form != PRIMAL
        out.converged[episode] = _solve(
            weights, bias, source, members, labels[episode], dual, c, work
        )
        if form == OWN_GRAM:
            blend_into(out.weights[episode], weights, table, rows[episode])


def fit_logistic(
    table: ndarray, rows: ndarray, labels: ndarray, ways: int, c: float, form: int
) -> Fit:
    """Fit each episode's `rows` [B, s] of `table`, whose meaning `form` gives."""
    episodes, samples = rows.shape
    out = Fit(
        buffer(episodes, ways, table.shape[1]),
        np.empty((episodes, ways), np.float32),
        np.empty(episodes, np.bool_),
    )
    present = buffer(1, samples)
    present[:, :samples] = 1
    work = _Work._make(
        [
            present,
            *buffer(6, ways, samples),
            *buffer(4, ways, table.shape[1] if form == PRIMAL else samples),
            *np.empty((3, ways), np.float32),
            np.arange(samples, dtype=np.int32),
            buffer(samples * (form == OWN_GRAM), samples),
        ]
    )
    _fit(out, table, rows, labels, float(c), form, work)
    return out
