"""From the pairs' solutions to normals, decisions and votes, for a batch of episodes."""

from typing import Any

import numpy as np
from numpy import ndarray

from cache.compiling import kernel
from headlab.kernels.buffers import buffer
from headlab.kernels.products import blend_line, gram_into
from headlab.kernels.simd import LANES, if_less, load, splat, store
from headlab.kernels.smo import make_benches, solve_pairs


def fit_pairs(grams: ndarray, bounds: ndarray, c: float) -> tuple[ndarray, ndarray, bool]:
    """Each sample's pull against each rival class [B, ways, s], the intercepts [B, pairs], and
    whether all converged. Pairs run (0, 1), (0, 2), ..., (1, 2), ..."""
    episodes, samples, ways = *grams.shape[:2], bounds.shape[1] - 1
    pulls = buffer(episodes, ways, samples)
    intercepts = np.empty((episodes, ways * (ways - 1) // 2), np.float32)
    return (
        pulls,
        intercepts,
        solve_pairs(pulls, intercepts, grams, bounds, float(c), make_benches(bounds)),
    )


@kernel
def _fit_normals(
    normals: ndarray,
    intercepts: ndarray,
    table: ndarray,
    rows: ndarray,
    bounds: ndarray,
    c: float,
    work: Any,
) -> bool:
    gram, pulls, benches, weights, members = work
    for episode in range(len(rows)):
        end = episode + 1
        gram_into(gram[0], table, rows, episode)
        if not solve_pairs(pulls, intercepts[episode:end], gram, bounds[episode:end], c, benches):
            return False
        _blend_pairs(
            normals[episode:end],
            pulls,
            bounds[episode:end],
            table,
            rows[episode:end],
            weights,
            members,
        )
    return True


def fit_normals(
    table: ndarray, rows: ndarray, bounds: ndarray, c: float
) -> tuple[ndarray, ndarray, bool]:
    """`gram`, `fit_pairs` and `blend_pairs`, an episode at a time to stay in cache."""
    episodes, samples, ways = *rows.shape, bounds.shape[1] - 1
    normals = buffer(episodes, ways * (ways - 1) // 2, table.shape[1])
    intercepts = np.empty(normals.shape[:2], np.float32)
    work = (
        buffer(1, samples, samples),
        buffer(1, ways, samples),
        make_benches(bounds),
        buffer(1, samples),
        np.empty(samples, np.int32),
    )
    return (
        normals,
        intercepts,
        _fit_normals(normals, intercepts, table, rows, bounds, float(c), work),
    )


@kernel
def _blend_pairs(
    out: ndarray,
    pulls: ndarray,
    bounds: ndarray,
    table: ndarray,
    rows: ndarray,
    weights: ndarray,
    members: ndarray,
) -> None:
    for episode in range(len(out)):
        pair = 0
        for first in range(pulls.shape[1]):
            for second in range(first + 1, pulls.shape[1]):
                count = 0
                for own, rival in ((first, second), (second, first)):
                    for sample in range(bounds[episode, own], bounds[episode, own + 1]):
                        weights[0, count] = pulls[episode, rival, sample]
                        members[count] = rows[episode, sample]
                        count += weights[0, count] != 0
                blend_line(out[episode][pair : pair + 1], weights, table, members[:count])
                pair += 1


def blend_pairs(pulls: ndarray, bounds: ndarray, table: ndarray, rows: ndarray) -> ndarray:
    """For each pair, the sum of its samples' rows by their pulls: [B, pairs, width]."""
    episodes, ways, samples = pulls.shape
    out = buffer(episodes, ways * (ways - 1) // 2, table.shape[1])
    _blend_pairs(out, pulls, bounds, table, rows, buffer(1, samples), np.empty(samples, np.int32))
    return out


@kernel
def _vote(out: ndarray, decisions: ndarray, intercepts: ndarray) -> None:
    for episode in range(len(out)):
        votes = out[episode]
        pair = 0
        for way in range(len(votes)):  # each class starts with the pairs in which it is second
            for column in range(0, votes.shape[1], LANES):
                store(votes, way, column, splat(way))
        for first in range(len(votes)):
            for second in range(first + 1, len(votes)):
                for column in range(0, votes.shape[1], LANES):
                    decision = load(decisions[episode], pair, column) + intercepts[episode, pair]
                    won = if_less(0.0, decision, 1.0, 0.0)
                    store(votes, first, column, load(votes, first, column) + won)
                    store(votes, second, column, load(votes, second, column) - won)
                pair += 1


def vote(decisions: ndarray, intercepts: ndarray, ways: int) -> ndarray:
    """How many pairs each class wins, [B, ways, q], from `decisions` [B, pairs, q]."""
    out = buffer(len(decisions), ways, decisions.shape[2])
    _vote(out, decisions, intercepts)
    return out
