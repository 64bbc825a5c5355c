"""Centres that are sums of an episode's own rows, and their similarities to those rows."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cache.compiling import subroutine
from headlab.kernels.buffers import as_rows, buffer
from headlab.kernels.products import blend_into, dots_into, gram


class Span(NamedTuple):
    """Each episode's rows: in the dual form those of its Gram matrix, and else its features."""

    table: ndarray
    rows: ndarray
    dual: bool
    centres: ndarray  # room for the primal form's [ways, d]
    classes: ndarray  # 0 .. ways - 1

    @classmethod
    def of(cls, table: ndarray, rows: ndarray, ways: int, uses: int) -> "Span":
        """The form that is cheaper for `uses` calls of `similarities_into`."""
        count, dim = rows.shape[1], table.shape[1]
        dual = count * dim / 2 + uses * ways * count < 2 * uses * ways * dim
        if dual:
            table, rows = as_rows(gram(table, rows))
        return cls(table, rows, dual, buffer(ways, dim), np.arange(ways, dtype=np.int32))


@subroutine
def similarities_into(out: ndarray, shares: ndarray, span: Span, episode: int) -> None:
    """`shares @ Z @ Z.T`, [ways, n], for the episode's rows Z."""
    rows = span.rows[episode]
    blend_into(out if span.dual else span.centres, shares, span.table, rows)
    if not span.dual:
        dots_into(out, span.centres, span.classes, span.table, rows)
