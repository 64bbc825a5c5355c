"""What a head is handed: some episodes of one size, without their queries' labels."""

import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from cache.draws.sampler import Draw
from cache.errors import HeadlabError, listing
from cache.layout import normalise
from headlab.episodes.table import Change, Table
from headlab.kernels import products
from headlab.kernels.buffers import as_rows, pad, padded

T = TypeVar("T")


class Batch:
    """B episodes, each with S support rows in `ways` classes and Q queries.

    The support is in class order; classes may differ in size. `support`, `support_labels` and
    `query` are fresh arrays on each use. The other members work on rows where they lie, are
    computed once for all the heads of a sweep, and must not be changed.
    """

    def __init__(
        self,
        support_table: Table,
        support_rows: np.ndarray,
        labels: np.ndarray,
        query_table: Table,
        query_rows: np.ndarray,
        ways: int,
    ) -> None:
        self.support_table, self.query_table, self.ways = support_table, query_table, ways
        self.support_rows, self.labels, self.query_rows = (
            np.require(array, np.int32, ["C", "W"]) for array in (support_rows, labels, query_rows)
        )
        self.supports, self.queries = support_rows.shape[1], query_rows.shape[1]
        self.dim = support_table.dim
        self.has_company = False  # whether other heads will ask for the same shared work
        self.borrowed: list[float] = []  # the seconds that sharing has saved
        self._shared: dict[object, tuple[Any, float]] = {}

    @classmethod
    def of(cls, support: np.ndarray, labels: np.ndarray, query: np.ndarray) -> "Batch":
        """From `support` [B, S, d], `labels` [B, S] from 0, and `query` [B, Q, d].

        Rows are normalised, and all is checked here, since the kernels check nothing.
        """
        support, labels, query = map(np.asarray, (support, labels, query))
        fits = support.shape[:2] == labels.shape and support.shape[::2] == query.shape[::2]
        if not (support.ndim == query.ndim == 3 and fits and support.size and query.size):
            raise HeadlabError(
                "Expected support [B, S, d], labels [B, S] and queries [B, Q, d], but got "
                f"{listing(list(array.shape) for array in (support, labels, query))}."
            )
        order = np.argsort(labels, axis=1, kind="stable")
        labels = np.take_along_axis(labels, order, 1)
        ways = len(np.unique(labels))
        if ways < 2 or not all(np.array_equal(np.unique(one), range(ways)) for one in labels):
            raise HeadlabError(
                "Each episode's labels must be 0, 1, ..., ways - 1, with none left out."
            )
        (supports, rows), (queries, query_rows) = as_rows(support), as_rows(query)
        return cls(
            Table.of(*normalise(supports[None], "The support")),
            np.take_along_axis(rows, order, 1),
            labels,
            Table.of(*normalise(queries[None], "The query array")),
            query_rows,
            ways,
        )

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, episodes: slice | np.ndarray) -> "Batch":
        return self._on(self.support_table, self.query_table, episodes)

    def mapped(self, change: Change) -> "Batch":
        """The same episodes after a change to each row: see `Table.mapped`."""
        return self._on(
            self.support_table.mapped(change), self.query_table.mapped(change), slice(None)
        )

    def averaged(self, views: int) -> "Batch":
        """The same episodes with each image, queries too, as its mean: see `Table.averaged`."""
        tables = self.support_table.averaged(views), self.query_table.averaged(views)
        return self._on(*tables, slice(None))

    @property
    def support(self) -> np.ndarray:
        """float32 [B, S, d]."""
        return self.gathered(self.support_table, self.support_rows)

    @property
    def support_labels(self) -> np.ndarray:
        """int64 [B, S]."""
        return self.labels.astype(np.int64)

    @property
    def query(self) -> np.ndarray:
        """float32 [B, Q, d]."""
        return self.gathered(self.query_table, self.query_rows)

    def gathered(self, table: Table, rows: np.ndarray) -> np.ndarray:
        return products.gather(table.padded, rows)[..., : table.dim]

    def episodes(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Support, labels and queries of each episode, gathered in fews to stay in cache."""
        labels = self.support_labels
        few = max(1, 2**19 // ((self.supports + self.queries) * self.dim))
        for start in range(0, len(self), few):
            part = slice(start, start + few)
            support = self.gathered(self.support_table, self.support_rows[part])
            query = self.gathered(self.query_table, self.query_rows[part])
            yield from zip(support, labels[part], query, strict=True)

    def support_views(self, views: int) -> np.ndarray:
        """The first `views` augmented views of the support, float32 [B, S, views, d]."""
        return self.support_table.augmented(views)[np.arange(views), self.support_rows[..., None]]

    def with_augmented_support(self, views: int) -> "Batch":
        """These episodes with each support image replaced by its first `views` augmented views."""

        def expand() -> Batch:
            offsets = np.arange(views, dtype=np.int32) * self.support_table.rows
            rows = (self.support_rows[..., None] + offsets).reshape(len(self), -1)
            labels = self.labels.repeat(views, axis=1)
            table = self.support_table.stacked(views)
            expanded = Batch(table, rows, labels, self.query_table, self.query_rows, self.ways)
            expanded.borrowed, expanded.has_company = self.borrowed, self.has_company
            return expanded

        return self.shared(("augmented", views), expand)

    @cached_property
    def bounds(self) -> np.ndarray:
        """Class c has the support from `bounds[:, c]` up to `bounds[:, c + 1]`: [B, ways + 1]."""
        if (self.labels == self.labels[0]).all():
            first = np.searchsorted(self.labels[0], np.arange(self.ways + 1)).astype(np.int32)
            return first[None].repeat(len(self), axis=0)
        keys = self.labels + (self.ways + 1) * np.arange(len(self))[:, None] + 1
        sizes = np.bincount(keys.ravel(), minlength=len(self) * (self.ways + 1))
        return sizes.reshape(len(self), -1).cumsum(1, dtype=np.int32)

    @property
    def gram(self) -> np.ndarray:
        """Support times support, [B, S, S padded]."""
        return self.shared(
            "gram", lambda: products.gram(self.support_table.padded, self.support_rows)
        )

    @property
    def similarities(self) -> np.ndarray:
        """Support times queries, [B, S, Q padded]."""
        support = self.support_table.padded, self.support_rows
        return self.shared("similarities", lambda: self._times_queries(*support))

    @property
    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """The class means [B, ways, d padded] and their squared lengths [B, ways]."""
        support = self.support_table.padded, self.support_rows
        return self.shared("means", lambda: products.class_means(*support, self.bounds))

    @property
    def mean_similarities(self) -> tuple[np.ndarray, np.ndarray]:
        """Class means times queries, [B, ways, Q padded], and the means' squared lengths."""
        support = self.support_table.padded, self.support_rows, self.bounds
        query = self.query_table.padded, self.query_rows
        return self.shared("mean similarities", lambda: products.mean_dots(*support, *query))

    def project(self, weights: np.ndarray) -> np.ndarray:
        """`weights` [B, m, d] times the queries: [B, m, Q padded]."""
        if (
            weights.shape[::2] not in {(len(self), self.dim), (len(self), padded(self.dim))}
            or weights.ndim != 3
        ):
            raise HeadlabError(  # the kernel checks no bounds
                f"expected weights of shape [{len(self)}, ways, {self.dim}], "
                f"but got {list(weights.shape)}."
            )
        return self._times_queries(*as_rows(pad(weights)))

    def as_scores(self, by_class: np.ndarray, biases: np.ndarray | None = None) -> np.ndarray:
        """[B, ways, Q padded], which kernels give, as [B, Q, ways], which heads return.

        `biases` [B, ways] are added in place.
        """
        if biases is not None:
            products.affine(by_class, 1, biases, out=by_class)
        return by_class[:, :, : self.queries].transpose(0, 2, 1)

    def shared(self, key: object, compute: Callable[[], T]) -> T:
        """`compute()`, done once for all heads that ask by `key`. Each is charged for its time."""
        if key in self._shared:
            self.borrowed.append(self._shared[key][1])
        else:
            started = time.perf_counter()
            self._shared[key] = compute(), time.perf_counter() - started
        return self._shared[key][0]

    def _times_queries(self, table: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return products.dots(table, rows, self.query_table.padded, self.query_rows)

    def _on(
        self, support_table: Table, query_table: Table, episodes: slice | np.ndarray
    ) -> "Batch":
        support = support_table, self.support_rows[episodes], self.labels[episodes]
        return Batch(*support, query_table, self.query_rows[episodes], self.ways)


def batches_of(
    draw: Draw, support_table: Table, query_table: Table
) -> Iterator[tuple[np.ndarray, Batch, np.ndarray]]:
    """For each size of episode in `draw`: their places, their batch, and its query labels."""
    if draw.support[:, -1].min() >= 0 and draw.query[:, -1].min() >= 0:
        support = support_table, draw.support, draw.support_labels
        batch = Batch(*support, query_table, draw.query, int(draw.ways[0]))
        yield np.arange(len(batch)), batch, draw.query_labels
        return
    sizes = np.stack([draw.ways, (draw.support >= 0).sum(1), (draw.query >= 0).sum(1)], axis=1)
    for size in np.unique(sizes, axis=0):
        places, (ways, supports, queries) = np.flatnonzero((sizes == size).all(1)), size.tolist()
        support = (
            support_table,
            draw.support[places, :supports],
            draw.support_labels[places, :supports],
        )
        batch = Batch(*support, query_table, draw.query[places, :queries], ways)
        yield places, batch, draw.query_labels[places, :queries]
