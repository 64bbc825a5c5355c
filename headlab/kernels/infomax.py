"""The two optimisers of TIM's loss.

An episode's columns are its queries, then its support. `truth` [B, ways, n] is one-hot on the
support and 0 on the queries.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cache.compiling import kernel, subroutine
from headlab.kernels.buffers import buffer, pad
from headlab.kernels.elementary import exp, log, sqrt
from headlab.kernels.lines import dot, mix, rescale, softmax, softmax_at
from headlab.kernels.matrices import inner
from headlab.kernels.products import blend, blend_into, dots_into
from headlab.kernels.simd import LANES, if_less, load, splat, store
from headlab.kernels.span import Span

QUERY, SUPPORT, WEIGHT = range(3)  # the rows of `roles`: two masks, and each image's weight
MOMENTUM, SQUARE_MOMENTUM, EPSILON = 0.9, 0.999, 1e-8  # Adam's usual constants
MAX_SQUARE = 25  # of a class's shares, on average; they start at 1 or less


class Loss(NamedTuple):
    temperature: float
    cross_entropy: float
    marginal: float
    conditional: float


def _roles(queries: int, count: int, query_weight: float, support_weight: float) -> ndarray:
    is_query = np.arange(count) < queries
    weights = np.where(is_query, query_weight / queries, support_weight / (count - queries))
    return pad(np.stack([is_query, ~is_query, weights]))


@subroutine
def _assign(
    targets: ndarray, chances: ndarray, logits: ndarray, roles: ndarray, loss: Loss, sharp: ndarray
) -> None:
    """p into `chances`, and into the queries' `targets` q: p sharpened, then evened by class."""
    for column in range(0, logits.shape[1], LANES):
        mass = softmax_at(chances, logits, column)
        if column < sharp.shape[1]:
            log_mass = log(mass)
            for way in range(len(logits)):
                log_chance = load(logits, way, column) - log_mass
                store(sharp, way, column, exp((1 + loss.conditional) * log_chance))
    for way in range(len(logits)):
        evening = dot(sharp, way, roles, QUERY) ** np.float32(-loss.marginal / (1 + loss.marginal))
        rescale(sharp, way, sharp, way, evening, np.float32(0))
    for column in range(0, sharp.shape[1], LANES):
        mass, is_query = splat(0.0), load(roles, QUERY, column)
        for way in range(len(logits)):
            mass += load(sharp, way, column)
        share = 1 / mass
        for way in range(len(logits)):
            guess, known = load(sharp, way, column) * share, load(targets, way, column)
            store(targets, way, column, if_less(0, is_query, guess, known))


@kernel
def _alternate(
    out: ndarray,
    all_weights: ndarray,
    all_targets: ndarray,
    span: Span,
    roles: ndarray,
    loss: Loss,
    steps: int,
    room: tuple[ndarray, ndarray, ndarray],
) -> None:
    """In the dual form, the weights are held as shares of the episode's rows."""
    chances, sharp, keep = room
    temperature, one = np.float32(loss.temperature), np.float32(1)
    for episode in range(len(out)):
        logits, weights, targets = out[episode], all_weights[episode], all_targets[episode]
        rows = span.rows[episode]
        for step in range(steps + 1):
            if span.dual:
                blend_into(logits, weights, span.table, rows)
            else:
                dots_into(logits, weights, span.classes, span.table, rows)
            for way in range(len(logits)):
                half_square = dot(weights, way, logits if span.dual else weights, way) / (one + one)
                rescale(logits, way, logits, way, temperature, -temperature * half_square)
            if step == steps or (span.dual and _too_large(weights)):
                break
            _assign(targets, chances, logits, roles, loss, sharp)
            # w += the sum of weight * (target - p) * (z - w), over the sum of weight * target
            for way in range(len(logits)):
                pace = one / dot(targets, way, roles, WEIGHT)
                keep[way] = pace * dot(chances, way, roles, WEIGHT)
                for column in range(0, logits.shape[1], LANES):
                    error = load(targets, way, column) - load(chances, way, column)
                    store(chances, way, column, pace * load(roles, WEIGHT, column) * error)
            if not span.dual:
                blend_into(span.centres, chances, span.table, rows)
            for way in range(len(logits)):
                mix(weights, way, keep[way], chances if span.dual else span.centres, way, one)


@subroutine
def _too_large(shares: ndarray) -> bool:
    """Whether they are well past the bound at which `alternate` starts again in the primal form."""
    return inner(shares, shares) > 2 * MAX_SQUARE * len(shares)


def alternate(
    table: ndarray,
    rows: ndarray,
    truth: ndarray,
    queries: int,
    loss: Loss,
    steps: int,
    *,
    try_dual: bool = True,
) -> ndarray:
    """Logits [B, ways, n padded] after closed-form steps, which stay in the span of the rows."""
    _, ways, count = truth.shape
    span = Span.of(table, rows, ways, uses=steps * try_dual)
    shares = pad(truth / truth.sum(2, keepdims=True, dtype=np.float32))
    weights, logits = shares if span.dual else blend(shares, table, rows), buffer(*truth.shape)
    roles = _roles(queries, count, 1 + loss.conditional, loss.cross_entropy)
    room = buffer(ways, count), buffer(ways, queries), np.empty(ways, np.float32)
    _alternate(logits, weights, pad(truth), span, roles, loss, steps, room)
    # Where the rows are linearly dependent, shares that cancel can grow until no digit is left.
    if span.dual and (lost := ~(np.vecdot(shares, shares).mean(1) <= MAX_SQUARE)).any():
        again = table, rows[lost], truth[lost], queries, loss, steps
        logits[lost] = alternate(*again, try_dual=False)
    return logits


@subroutine
def _slopes(
    out: ndarray, logits: ndarray, truth: ndarray, roles: ndarray, loss: Loss, crowding: ndarray
) -> None:
    """The loss's derivative by each logit."""
    softmax(out, logits)
    for way in range(len(out)):
        crowding[way] = loss.marginal * math.log(dot(out, way, roles, QUERY))
    for column in range(0, out.shape[1], LANES):
        expected = splat(0.0)
        for way in range(len(out)):
            cost = crowding[way] - loss.conditional * load(logits, way, column)
            expected += load(out, way, column) * cost
        for way in range(len(out)):
            chance = load(out, way, column)
            cost = crowding[way] - loss.conditional * load(logits, way, column)
            of_query, of_support = chance * (cost - expected), chance - load(truth, way, column)
            slope = if_less(0, load(roles, SUPPORT, column), of_support, of_query)
            store(out, way, column, slope * load(roles, WEIGHT, column))


@subroutine
def _adam_step(
    weights: ndarray, gradient: ndarray, moments: ndarray, rate: float, step: int
) -> None:
    first, second = moments[0], moments[1]
    pace, unbias = rate / (1 - MOMENTUM**step), 1 / (1 - SQUARE_MOMENTUM**step)
    for way in range(len(weights)):
        for column in range(0, weights.shape[1], LANES):
            slope = load(gradient, way, column)
            mean = MOMENTUM * load(first, way, column) + (1 - MOMENTUM) * slope
            square = SQUARE_MOMENTUM * load(second, way, column)
            square += (1 - SQUARE_MOMENTUM) * slope * slope
            store(first, way, column, mean)
            store(second, way, column, square)
            move = pace * mean / (sqrt(square * unbias) + EPSILON)
            store(weights, way, column, load(weights, way, column) - move)


@kernel
def _descend(
    out: ndarray,
    all_weights: ndarray,
    truth: ndarray,
    span: Span,
    roles: ndarray,
    loss: Loss,
    schedule: tuple[int, float, bool],
    room: tuple[ndarray, ndarray, ndarray, ndarray, ndarray],
) -> None:
    steps, rate, cosine = schedule
    moments, similarities, slopes, squares, crowding = room
    gradient, temperature = span.centres, loss.temperature
    for episode in range(len(out)):
        logits, weights, rows = out[episode], all_weights[episode], span.rows[episode]
        for step in range(steps + 1):
            dots_into(similarities, weights, span.classes, span.table, rows)
            for way in range(len(logits)):
                squares[way] = square = max(dot(weights, way, weights, way), 1e-24)
                scale = temperature / math.sqrt(square) if cosine else temperature
                shift = 0.0 if cosine else -temperature * square / 2
                rescale(logits, way, similarities, way, np.float32(scale), np.float32(shift))
            if step == steps:
                break
            _slopes(slopes, logits, truth[episode], roles, loss, crowding)
            blend_into(gradient, slopes, span.table, rows)
            for way in range(len(logits)):
                if cosine:
                    scale = temperature / math.sqrt(squares[way])
                    inward = dot(slopes, way, similarities, way) / squares[way]
                else:
                    scale = temperature
                    inward = dot(slopes, way, roles, QUERY) + dot(slopes, way, roles, SUPPORT)
                mix(gradient, way, np.float32(scale), weights, way, np.float32(-scale * inward))
            _adam_step(weights, gradient, moments[episode], rate, step + 1)


def descend(
    table: ndarray,
    rows: ndarray,
    truth: ndarray,
    queries: int,
    loss: Loss,
    steps: int,
    *,
    start: ndarray,
    rate: float,
    cosine: bool,
) -> ndarray:
    """Logits [B, ways, n padded] after Adam's steps from the weights `start`.

    Adam scales each coordinate on its own, which leaves the span, so there is no dual form.
    """
    episodes, ways, count = truth.shape
    weights, moments = buffer(*start.shape), buffer(episodes, 2, *start.shape[1:])
    weights[:], moments[:] = start, 0
    room = moments, buffer(ways, count), buffer(ways, count), np.empty(ways), np.empty(ways)
    roles, logits = _roles(queries, count, 1, loss.cross_entropy), buffer(*truth.shape)
    span = Span.of(table, rows, ways, uses=0)
    _descend(logits, weights, pad(truth), span, roles, loss, (steps, rate, cosine), room)
    return logits
