"""PT-MAP's loop: share the queries equally among the classes, then move the centres."""

import math

import numpy as np
from numpy import ndarray

from cache.compiling import kernel, subroutine
from headlab.kernels.buffers import buffer, pad
from headlab.kernels.lines import dot, mix, rescale, softmax
from headlab.kernels.products import blend
from headlab.kernels.simd import LANES, load, splat, store
from headlab.kernels.span import Span, similarities_into

TOLERANCE = 1e-5  # on each class's share of the queries, as a fraction of it
MAX_SWEEPS = 1_000_000
MAX_SCALING = 1e6  # beyond it, a class's scaling moves into the exponent, where it cannot overflow
REAL, SCALING = 0, 1  # the rows of `by_query`: a mask for the padding, and Sinkhorn's scalings
ONE, ZERO = np.float32(1), np.float32(0)


@kernel
def _centre(out: ndarray, table: ndarray, rows: ndarray, means: ndarray) -> None:
    for episode in range(len(out)):
        centred = out[episode]
        for place in range(len(centred)):
            rescale(centred, place, table, np.intp(rows[episode, place]), ONE, ZERO)
            mix(centred, place, ONE, means[episode], np.intp(0), -ONE)
            # What is left of a row that equals the mean is rounding, and must stay small.
            length = np.float32(max(math.sqrt(dot(centred, place, centred, place)), 1e-4))
            rescale(centred, place, centred, place, ONE / length, ZERO)


def centred(table: ndarray, rows: ndarray) -> ndarray:
    """Each episode's rows [B, n] less their mean, at unit length: [B, n, width]."""
    out, count = buffer(*rows.shape, table.shape[1]), rows.shape[1]
    means = blend(pad(np.full((len(rows), 1, count), 1 / count)), table, rows)
    _centre(out, table, rows, means)
    return out


@subroutine
def _sinkhorn(
    plan: ndarray,
    similarities: ndarray,
    sharpness: float,
    quota: float,
    by_class: ndarray,
    by_query: ndarray,
    max_sweeps: int,
) -> bool:
    """Scale exp(sharpness * similarities) so that each query gives 1 and each class gets `quota`.

    Class k's scaling is `exp(by_class[0, k]) * by_class[1, k]`, and the next call starts from it.
    """
    potentials, scalings, last, momenta = by_class[0], by_class[1], by_class[2], by_class[3]
    restart, worst = True, np.inf
    for _ in range(max_sweeps):
        if restart:
            for way in range(len(plan)):
                potentials[way] += math.log(scalings[way])
                scalings[way] = last[way] = 1
                rescale(plan, way, similarities, way, sharpness, potentials[way])
            softmax(plan, plan)
        for column in range(0, plan.shape[1], LANES):
            given = splat(0.0)
            for way in range(len(plan)):
                given += scalings[way] * load(plan, way, column)
            store(by_query, SCALING, column, load(by_query, REAL, column) / given)
        if worst < TOLERANCE:
            for way in range(len(plan)):
                for column in range(0, plan.shape[1], LANES):
                    scaling = scalings[way] * load(by_query, SCALING, column)
                    store(plan, way, column, load(plan, way, column) * scaling)
            return True
        restart, worst, agreement = False, 0.0, 0.0
        for way in range(len(plan)):
            scaling = quota / dot(plan, way, by_query, SCALING)
            step, momenta[way] = scaling / scalings[way] - ONE, scaling / last[way]
            worst, agreement = max(worst, abs(step)), agreement + step * (momenta[way] - ONE)
            scalings[way] = last[way] = scaling
        for way in range(len(plan)):
            # Plain sweeps crawl where classes barely overlap, so repeat a move while it helps.
            if agreement > 0 and worst >= TOLERANCE:
                scalings[way] *= min(max(momenta[way], np.float32(0.5)), np.float32(2))
            restart |= not 1 / MAX_SCALING < scalings[way] < MAX_SCALING
    return False


@kernel
def _transport(
    out: ndarray,
    mean_similarities: ndarray,
    shots: ndarray,
    span: Span,
    settings: tuple[float, float, int, int],
    room: tuple[ndarray, ndarray, ndarray, ndarray],
) -> bool:
    sharpness, rate, rounds, max_sweeps = settings
    similarities, pulled, by_class, by_query = room
    quota = np.float32(span.rows.shape[1] / out.shape[1])
    for episode in range(len(out)):
        plan, of_means = out[episode], mean_similarities[episode]
        for way in range(len(plan)):
            rescale(similarities, way, of_means, way, ONE, ZERO)
            by_class[0, way], by_class[1, way] = 0, 1
        for done in range(rounds + 1):
            # Of a squared distance, only -2 * centre . query counts: the scalings absorb the rest.
            steep = np.float32(2 * sharpness)
            if not _sinkhorn(plan, similarities, steep, quota, by_class, by_query, max_sweeps):
                return False
            if done == rounds:
                break
            similarities_into(pulled, plan, span, episode)
            for way in range(len(plan)):
                pace = np.float32(rate / (quota + shots[episode, way]))
                mix(pulled, way, ONE, of_means, way, np.float32(shots[episode, way]))
                mix(similarities, way, np.float32(1 - rate), pulled, way, pace)
    return True


def transport(
    mean_similarities: ndarray,
    shots: ndarray,
    table: ndarray,
    rows: ndarray,
    sharpness: float,
    rate: float,
    rounds: int,
) -> tuple[ndarray, bool]:
    """The last plan [B, ways, Q padded] for the queries `rows`, and whether all plans converged."""
    ways, queries = shots.shape[1], rows.shape[1]
    plans, span = buffer(len(rows), ways, queries), Span.of(table, rows, ways, rounds)
    scalings = np.empty((4, ways), np.float32), pad(np.ones((2, queries)))
    room = buffer(ways, queries), buffer(ways, queries), *scalings
    settings = sharpness, rate, rounds, MAX_SWEEPS
    return plans, _transport(plans, mean_similarities, shots, span, settings, room)
