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
from headlab.kernels.cross_entropy import ROUNDING, advance, line_search, renew_bias_gradient
from headlab.kernels.matrices import centre_rows, clear, combine, inner, row_sum
from headlab.kernels.products import blend_into, dots_into, gram_into

TOLERANCE = 1e-4  # the objective is strongly convex, so this bounds |W - optimum| / |W|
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
        with_last, bias_square, bias_distance = renew_bias_gradient(work, c)
        floor = (ROUNDING * c) ** 2 * inner(work.errors, work.errors)
        combine(work.last_gradient, 0.0, gradient, 1.0)
        combine(work.gradient_effect, 0.0, work.errors, c)
        centre_rows(work.gradient_effect, work.present, len(rows))
        if dual:
            combine(gradient, 0.0, work.gradient_effect, 1.0)
        else:
            blend_into(gradient, work.gradient_effect, table, rows)
        combine(gradient, 1.0, weights, 1.0)
        _effect(work.gradient_effect, gradient, table, rows, dual, work)
        centre_rows(work.gradient_effect, work.present, len(rows))

        square = inner(gradient, gradient_image)
        doubt = ROUNDING * inner(gradient, gradient) if dual else 0.0
        allowed = TOLERANCE**2 * weight_square
        if square + doubt <= allowed + floor:
            if bias_distance**2 <= allowed / ways + (5 * ROUNDING) ** 2:
                # Large coefficients that nearly cancel magnify the Gram matrix's rounding.
                return not dual or ROUNDING * inner(weights, weights) <= TOLERANCE * weight_square
            if square <= floor:  # mere rounding, which must not drown the intercepts' signal
                square = doubt = 0.0
                last_square = math.inf
                clear(gradient)
                clear(work.gradient_effect)
        if not square + bias_square > doubt:
            return False  # the Gram matrix has too few digits to go on with

        # Polak-Ribiere, starting afresh where that would not go downhill.
        square += bias_square
        turn = (
            max(0.0, square - with_last - inner(work.last_gradient, gradient_image)) / last_square
        )
        carried = inner(direction, gradient_image)
        for way in range(ways):
            carried += work.bias_direction[way] * work.bias_gradient[way]
        if turn * carried > square / 2:
            turn = 0.0
        last_square = square
        combine(direction, turn, gradient, -1.0)
        combine(work.direction_effect, turn, work.gradient_effect, -1.0)
        for way in range(ways):
            work.bias_direction[way] = turn * work.bias_direction[way] - work.bias_newton[way]

        overlap, length = inner(weights, direction_image), inner(direction, direction_image)
        step = line_search(work, c, turn * carried - square, overlap, max(length, 0.0))
        combine(weights, 1.0, direction, step)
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
        clear(matrix)
    for matrix in (weights, work.gradient, work.last_gradient, work.direction):
        clear(matrix)
    for way in range(len(bias)):
        bias[way] = work.bias_newton[way] = work.bias_direction[way] = 0
    for sample in range(len(rows)):
        work.truth[labels[sample], sample] = 1
    advance(work, np.float64(0))
    converged = _descend(weights, bias, table, rows, dual, c, work)
    _effect(work.gradient_effect, weights, table, rows, dual, work)
    for way in range(len(bias)):  # undo the centring
        bias[way] -= row_sum(work.gradient_effect, way) / len(rows)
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
