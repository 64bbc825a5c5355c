"""The numbers of a split without its labels: all of it that a head may see while scoring."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod, ref

import numpy as np

from cache.errors import HeadlabError
from headlab.kernels.buffers import buffer

ROWS_AT_ONCE = 2048
Change = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Table:
    """Rows of features in several views, each read when it is first asked for."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        read_view: Callable[[int, np.ndarray], object],
        read_norms: Callable[[], np.ndarray],
    ) -> None:
        """`shape` is (views, rows, dim), and `read_view(view, out)` fills `out` [rows, dim]."""
        self.views = shape[0] - 1  # the augmented ones
        self.rows, self.dim = shape[1:]
        self._read_view, self._read_norms = read_view, read_norms
        self._clean: np.ndarray | None = None
        self._augmented: np.ndarray | None = None
        self._norms: np.ndarray | None = None
        self._derived: WeakKeyDictionary[object, dict[str, Table]] = WeakKeyDictionary()
        self._averages: dict[int, Table] = {}
        self._lock = threading.RLock()

    @classmethod
    def of(cls, values: np.ndarray, norms: np.ndarray | None = None) -> "Table":
        """A table of `values` [view, rows, dim], as they are."""
        lengths = np.ones(values.shape[:2], np.float32) if norms is None else norms
        views, rows, dim = values.shape
        return cls(
            (views, rows, dim), lambda view, out: np.copyto(out, values[view]), lambda: lengths
        )

    def copy(self) -> "Table":
        """A table that reads the same numbers into arrays of its own."""
        shape = (self.views + 1, self.rows, self.dim)
        return Table(shape, self._read_view, lambda: self.norms.copy())

    @property
    def padded(self) -> np.ndarray:
        """The clean view as the kernels read it."""
        with self._lock:
            if self._clean is None:
                self._clean = self._read(range(1))[0]
            return self._clean

    @property
    def embeddings(self) -> np.ndarray:
        return self.padded[:, : self.dim]

    def padded_augmented(self, views: int) -> np.ndarray:
        if not 0 <= views <= self.views:
            raise HeadlabError(
                f"{views} augmented views were asked for, but there are {self.views}."
            )
        with self._lock:
            if self._augmented is None or len(self._augmented) < views:
                self._augmented = self._read(range(1, views + 1))
            return self._augmented[:views]

    def augmented(self, views: int | None = None) -> np.ndarray:
        """The first `views` augmented views, by default all: float32 [views, rows, dim]."""
        return self.padded_augmented(self.views if views is None else views)[..., : self.dim]

    def stacked(self, views: int) -> "Table":
        """The first `views` augmented views, one below another, with no copy made."""
        table = Table(
            (1, views * self.rows, self.dim),
            self._read_view,
            lambda: self.norms[1 : views + 1].reshape(1, -1),
        )
        table._clean = self.padded_augmented(views).reshape(table.rows, -1)
        return table

    def averaged(self, views: int) -> "Table":
        """One view: the mean of the clean view and up to `views` others, which are not kept.

        Its rows are shorter than 1, and its norms are the clean view's.
        """
        count = min(views, self.views) + 1

        def read_mean(_: int, out: np.ndarray) -> None:
            self._read_view(0, out)
            other = np.empty_like(out)
            for view in range(1, count):
                self._read_view(view, other)
                out += other
            out /= count

        if count == 1:
            return self
        with self._lock:
            if count not in self._averages:
                shape = (1, self.rows, self.dim)
                self._averages[count] = Table(shape, read_mean, lambda: self.norms[:1])
            return self._averages[count]

    @property
    def norms(self) -> np.ndarray:
        """The rows' lengths before normalising, [view, rows], with the clean view first."""
        with self._lock:
            if self._norms is None:
                self._norms = self._read_norms()
            return self._norms

    def mapped(self, change: Change) -> "Table":
        """This table with `change(rows [n, dim], their norms [n])` applied to each view.

        `change` must treat each row on its own. Pass a method: the result is then computed once,
        and kept for as long as the method's object lives.
        """
        owner = getattr(change, "__self__", change)
        with self._lock:
            kept = self._derived.setdefault(owner, {})
            if change.__name__ not in kept:
                weak = WeakMethod(change) if owner is not change else ref(change)
                kept[change.__name__] = self._map(weak)
            return kept[change.__name__]

    def _map(self, change: Callable[[], Any]) -> "Table":
        def read_view(view: int, out: np.ndarray) -> None:
            source = self.augmented(view)[-1] if view else self.embeddings
            for start in range(0, self.rows, ROWS_AT_ONCE):
                part = slice(start, start + ROWS_AT_ONCE)
                out[part] = change()(source[part], self.norms[view, part])

        dim = change()(self.embeddings[:1], self.norms[0, :1]).shape[1]
        return Table((self.views + 1, self.rows, dim), read_view, lambda: self.norms)

    def _read(self, views: range) -> np.ndarray:
        array = buffer(len(views), self.rows, self.dim)
        for place, view in reversed(list(enumerate(views))):  # a source then loads its views once
            self._read_view(view, array[place, :, : self.dim])
        return array
