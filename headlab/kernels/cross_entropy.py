"""The softmax loss of one episode's support along a direction of descent.

`work` is the solver's in `logistic`, whose matrices are [class, sample].
"""

import math
from typing import Any

import numpy as np

from cache.compiling import subroutine
from headlab.kernels.elementary import exp
from headlab.kernels.simd import LANES, if_less, load, maximum, splat, store, total

ROUNDING = 2e-7  # what float32 sums cannot resolve, relative to their terms


@subroutine
def advance(work: Any, step: float) -> None:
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
def line_search(work: Any, c: float, slope: float, overlap: float, length: float) -> float:
    """Newton's method along the direction, kept within a bracket. Leaves the logits there.

    `overlap` is <weights, direction>, `length` is <direction, direction>, and `slope` is negative.
    """
    enough, step, low, high = -0.1 * slope, 0.0, 0.0, math.inf
    curvature = _loss_derivatives(work)[1]
    for _ in range(40):
        proposal = step - slope / (length + c * curvature + 1e-300)
        if not low < proposal < high:
            proposal = (low + high) / 2
        advance(work, proposal - step)
        step = proposal
        loss_slope, curvature = _loss_derivatives(work)
        slope = overlap + step * length + c * loss_slope
        if abs(slope) <= enough:
            break
        low, high = (step, high) if slope < 0 else (low, step)
    return step


@subroutine
def renew_bias_gradient(work: Any, c: float) -> tuple[float, float, float]:
    """Returns its products with its last and new Newton steps, and the largest step."""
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
