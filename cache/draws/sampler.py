"""Episodes as row numbers, drawn from labels alone."""

from typing import NamedTuple

import numpy as np

from cache.draws.kernels import draw_apart, draw_freely
from cache.errors import HeadlabError, listing


class Pool(NamedTuple):
    """Rows by class: class c has `rows[starts[c]:starts[c + 1]]`."""

    rows: np.ndarray
    starts: np.ndarray
    groups: np.ndarray  # for each row, from 0; empty where any two rows may meet

    @classmethod
    def of(cls, labels: np.ndarray, groups: np.ndarray | None = None) -> "Pool":
        """Index `labels`, which count from 0. Rows with a negative label are left out."""
        rows = np.argsort(labels, kind="stable")[np.count_nonzero(labels < 0) :]
        starts = np.concatenate([[0], np.cumsum(np.bincount(labels[rows]))])
        numbered = np.empty(0) if groups is None else groups
        return cls(rows.astype(np.int32), starts.astype(np.int64), numbered.astype(np.int32))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)


class Shape(NamedTuple):
    """What to draw. Ways, and each class's shots, are uniform up to their maximum."""

    ways: int
    max_ways: int
    shots: int
    max_shots: int
    queries: int  # for each class; on average, where `dirichlet` is above 0
    dirichlet: float = 0.0
    open_ways: int = 0  # further classes, which give queries and no support
    disjoint: bool = False

    @classmethod
    def balanced(cls, ways: int, shots: int, queries: int) -> "Shape":
        return cls(ways, ways, shots, shots, queries)

    @property
    def supports(self) -> int:
        """The most support rows that an episode has."""
        return self.max_ways * self.max_shots

    @property
    def query_rows(self) -> int:
        return (self.max_ways + self.open_ways) * self.queries

    @property
    def queries_of_one_class(self) -> int:
        return self.queries * (self.max_ways if self.dirichlet else 1)

    @property
    def varies(self) -> bool:
        return self.max_ways > self.ways or self.max_shots > self.shots


class Draw(NamedTuple):
    """Some episodes, as int32 arrays [episodes, ...]. Shorter episodes are padded with -1."""

    support: np.ndarray  # row numbers, class by class
    support_labels: np.ndarray  # 0 .. ways - 1, ascending
    query: np.ndarray  # row numbers, shuffled
    query_labels: np.ndarray  # -1 also marks an open-set query
    classes: np.ndarray  # the pool's class behind each label, then the open-set classes
    ways: np.ndarray

    @classmethod
    def blank(cls, shape: Shape, episodes: int) -> "Draw":
        widths = [shape.supports] * 2 + [shape.query_rows] * 2 + [shape.max_ways + shape.open_ways]
        arrays = [np.empty((episodes, width), np.int32) for width in widths]
        for array in arrays if shape.varies else []:
            array.fill(-1)
        return cls._make([*arrays, np.empty(episodes, np.int32)])

    def select(self, episodes: slice | np.ndarray) -> "Draw":
        return Draw(*(array[episodes] for array in self))


class _Work(NamedTuple):
    deck: np.ndarray
    picks: np.ndarray
    classes: np.ndarray
    shots: np.ndarray
    queries: np.ndarray
    shares: np.ndarray
    sides: np.ndarray


class Sampler:
    """Draws any range of a seed's episodes, from any thread.

    `query_pool` has the same classes as `pool`, and both then have groups, numbered alike.
    """

    def __init__(self, pool: Pool, shape: Shape, seed: int, query_pool: Pool | None = None) -> None:
        self.pool, self.shape, self.seed = pool, shape, seed
        self.query_pool = pool if query_pool is None else query_pool
        sizes = np.concatenate([pool.sizes, self.query_pool.sizes])
        self._deck_size = int(max(sizes.max(), len(pool.sizes)))
        self._groups = (
            int(max(pool.groups.max(initial=-1), self.query_pool.groups.max(initial=-1))) + 1
        )
        # The kernels check no bounds.
        need = shape.max_shots + shape.queries_of_one_class
        if shape.max_ways + shape.open_ways > len(pool.sizes):
            raise HeadlabError(f"There are only {len(pool.sizes)} classes to draw ways from.")
        if not self._groups and (sizes < need).any():
            short = listing(np.flatnonzero(pool.sizes < need))
            raise HeadlabError(
                f"An episode needs {need} images a class; these have fewer: {short}."
            )

    def draw(self, start: int, stop: int, out: Draw | None = None) -> Draw:
        """Episodes `start` to `stop` - 1. Disjoint episodes start at 0, and may run out early."""
        drawn = Draw.blank(self.shape, stop - start) if out is None else out
        classes = self.shape.max_ways + self.shape.open_ways
        work = _Work(
            np.arange(self._deck_size, dtype=np.int32),
            np.empty(self._deck_size, np.int32),
            *np.empty((3, classes), np.int32),
            shares=np.empty(classes),
            sides=np.zeros(self._groups, np.int8),
        )  # type: ignore[misc]
        if not self._groups:
            draw_freely(self.pool, self.shape, self.seed, start, work, drawn)
            return drawn
        done = draw_apart(self.pool, self.query_pool, self.shape, self.seed, start, work, drawn)
        if done < stop - start and not (self.shape.disjoint and done):
            raise HeadlabError(
                "No episode of this size keeps every group on one side of support and query. "
                + "Rows with one id are a group, and ids are row numbers unless you give them. "
                * (self.query_pool is not self.pool)
                + "Ask for fewer ways, shots or queries."
            )
        return drawn.select(slice(done))

    def straddles(self, drawn: Draw) -> bool:
        """Whether a group gives both support and queries to one of these episodes."""
        if not self._groups:
            return False
        firsts = self._groups * np.arange(len(drawn.ways))[:, None]
        support, query = (
            (firsts + pool.groups[rows])[rows >= 0]
            for pool, rows in ((self.pool, drawn.support), (self.query_pool, drawn.query))
        )
        return bool(np.isin(query, support).any())
