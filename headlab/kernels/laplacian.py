"""LaplacianShot's bound updates, in which each query leans towards its neighbours' labels."""

import numpy as np
from numpy import ndarray

from cache.compiling import kernel, subroutine
from headlab.kernels.buffers import buffer
from headlab.kernels.lines import rescale, softmax
from headlab.kernels.products import gram
from headlab.kernels.simd import LANES, if_less, load, maximum, splat, store


@subroutine
def _find_neighbours(neighbours: ndarray, similarities: ndarray, found: ndarray) -> None:
    """Fill `neighbours` [k, Q], nearest first. Those taken are struck out of `similarities`."""
    queries = len(similarities)
    for query in range(queries):
        similarities[query, query] = -np.inf
    for rank in range(len(neighbours)):
        for column in range(0, queries, LANES):
            best, nearest = splat(-np.inf), splat(0.0)
            for other in range(queries):
                similarity = load(similarities, other, column)
                nearest = if_less(best, similarity, other, nearest)
                best = maximum(best, similarity)
            store(found, 0, column, nearest)
        for query in range(queries):
            neighbours[rank, query] = found[0, query]
            similarities[neighbours[rank, query], query] = -np.inf


@kernel
def _smooth(
    out: ndarray,
    closeness: ndarray,
    similarities: ndarray,
    weight: float,
    steps: int,
    neighbours: ndarray,
    logits: ndarray,
) -> None:
    for episode in range(len(out)):
        chances = out[episode]
        _find_neighbours(neighbours, similarities[episode], logits)
        for step in range(steps + 1):
            for way in range(len(chances)):
                rescale(logits, way, closeness[episode], way, np.float32(1), np.float32(0))
                for rank in range(len(neighbours) if step else 0):
                    own, theirs, others = logits[way], chances[way], neighbours[rank]
                    for query in range(len(others)):
                        own[query] += weight * theirs[others[query]]
            softmax(chances, logits)


def smooth(
    closeness: ndarray, table: ndarray, rows: ndarray, neighbours: int, weight: float, steps: int
) -> ndarray:
    """Repeat y = softmax(closeness + weight * the neighbours' y), for unit-length `rows`."""
    out, queries = buffer(*closeness.shape), rows.shape[1]
    room = np.empty((min(neighbours, queries - 1), queries), np.uint32), buffer(*out.shape[1:])
    _smooth(out, closeness, gram(table, rows), np.float32(weight), steps, *room)
    return out
