"""From the pairs' solutions to normals and votes, for a batch of episodes.

Pairs of classes run (0, 1), (0, 2), ..., (1, 2), ...
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from cache.compiling import kernel, subroutine
from headlab.kernels.buffers import buffer
from headlab.kernels.products import blend_line, gram_into
from headlab.kernels.simd import LANES, if_less, load, splat, store
from headlab.kernels.smo import make_benches, solve_pairs


class _Terms(NamedTuple):
    """Room for one pair's support vectors: their pulls and their row numbers."""

    pulls: ndarray
    rows: ndarray

    @classmethod
    def for_samples(cls, samples: int) -> "_Terms":
        return cls(buffer(1, samples), np.empty(samples, np.int32))


def _pairs(ways: int) -> int:
    return ways * (ways - 1) // 2


def fit_pairs(grams: ndarray, bounds: ndarray, c: float) -> tuple[ndarray, ndarray, bool]:
    """Each sample's pull against each rival class [B, ways, s], the intercepts [B, pairs], and
    whether all converged."""
    episodes, samples, ways = *grams.shape[:2], bounds.shape[1] - 1
    pulls = buffer(episodes, ways, samples)
    intercepts = np.empty((episodes, _pairs(ways)), np.float32)
    converged = solve_pairs(pulls, intercepts, grams, bounds, float(c), make_benches(bounds))
    return pulls, intercepts, converged


@subroutine
def _blend_pair(
    line: ndarray, first: int, second: int, pulls: ndarray, support: Any, terms: Any
) -> None:
    """The sum of the pair's rows by their pulls. `support` is a table, its rows and bounds."""
    (table, rows, bounds), count = support, 0
    for own, rival in ((first, second), (second, first)):
        for sample in range(bounds[own], bounds[own + 1]):
            terms.pulls[0, count], terms.rows[count] = pulls[rival, sample], rows[sample]
            count += pulls[rival, sample] != 0
    blend_line(line, terms.pulls, table, terms.rows[:count])


@kernel
def _normals(
    out: ndarray, pulls: ndarray, table: ndarray, rows: ndarray, bounds: ndarray, terms: Any
) -> None:
    for episode in range(len(out)):
        support, pair = (table, rows[episode], bounds[episode]), 0
        for first in range(pulls.shape[1]):
            for second in range(first + 1, pulls.shape[1]):
                line = out[episode][pair : pair + 1]
                _blend_pair(line, first, second, pulls[episode], support, terms)
                pair += 1


def normals_of(pulls: ndarray, table: ndarray, rows: ndarray, bounds: ndarray) -> ndarray:
    """Each pair's W, [B, pairs, width]."""
    out = buffer(len(rows), _pairs(pulls.shape[1]), table.shape[1])
    _normals(out, pulls, table, rows, bounds, _Terms.for_samples(rows.shape[1]))
    return out


@kernel
def _fit_normals(out: ndarray, intercepts: ndarray, support: Any, c: float, work: Any) -> bool:
    (table, rows, bounds), (gram, pulls, benches, terms) = support, work
    for episode in range(len(rows)):
        one = slice(episode, episode + 1)
        gram_into(gram[0], table, rows, episode)
        if not solve_pairs(pulls, intercepts[one], gram, bounds[one], c, benches):
            return False
        _normals(out[one], pulls, table, rows[one], bounds[one], terms)
    return True


def fit_normals(
    table: ndarray, rows: ndarray, bounds: ndarray, c: float
) -> tuple[ndarray, ndarray, bool]:
    """`gram`, `fit_pairs` and `normals_of`, an episode at a time to stay in cache."""
    episodes, samples, ways = *rows.shape, bounds.shape[1] - 1
    out = buffer(episodes, _pairs(ways), table.shape[1])
    intercepts = np.empty(out.shape[:2], np.float32)
    gram, pulls = buffer(1, samples, samples), buffer(1, ways, samples)
    work = gram, pulls, make_benches(bounds), _Terms.for_samples(samples)
    return out, intercepts, _fit_normals(out, intercepts, (table, rows, bounds), float(c), work)


@subroutine
def _open_ballot(votes: ndarray) -> None:
    for way in range(len(votes)):  # each class starts with the pairs in which it is second
        for column in range(0, votes.shape[1], LANES):
            store(votes, way, column, splat(way))


@subroutine
def _cast(votes: ndarray, first: int, second: int, line: ndarray, intercept: float) -> None:
    for column in range(0, votes.shape[1], LANES):
        won = if_less(0.0, load(line, 0, column) + intercept, 1.0, 0.0)
        store(votes, first, column, load(votes, first, column) + won)
        store(votes, second, column, load(votes, second, column) - won)


@kernel
def _vote(out: ndarray, values: ndarray, intercepts: ndarray, weighing: Any, work: Any) -> None:
    """`values` are each pair's decisions, or else similarities, which the pulls weigh."""
    (pulls, samples, bounds), (line, terms) = weighing, work
    for episode in range(len(out)):
        votes, pair = out[episode], 0
        _open_ballot(votes)
        for first in range(len(votes)):
            for second in range(first + 1, len(votes)):
                if len(pulls):
                    support = values[episode], samples, bounds[episode]
                    _blend_pair(line, first, second, pulls[episode], support, terms)
                else:
                    line = values[episode][pair : pair + 1]
                _cast(votes, first, second, line, intercepts[episode, pair])
                pair += 1


def vote(
    values: ndarray, intercepts: ndarray, bounds: ndarray, pulls: ndarray | None = None
) -> ndarray:
    """How many pairs each class wins, [B, ways, q].

    `values` are normals times queries [B, pairs, q] or, with `pulls`, support times queries
    [B, s, q]. A pair's decisions are then made, counted and forgotten in turn.
    """
    episodes, lines, queries = values.shape
    out = buffer(episodes, bounds.shape[1] - 1, queries)
    weighing = buffer(0, 0, 0) if pulls is None else pulls, np.arange(lines, dtype=np.int32), bounds
    _vote(out, values, intercepts, weighing, (buffer(1, queries), _Terms.for_samples(lines)))
    return out
