"""The least time that a head could take here: its bytes or its arithmetic, whichever is slower."""

from functools import cache

import numba
import numpy as np

import headlab
from benchmarks.timing import seconds
from headlab.threads import in_threads, thread_count


@numba.njit(nogil=True, fastmath=True)
def _add_up(values: np.ndarray, passes: int) -> float:
    total = np.float32(0)
    for _ in range(passes):
        for place in range(len(values)):
            total += values[place]
    return total


@cache
def bytes_per_second(table_bytes: int) -> float:
    """Reading a table of this size in order, on all cores, from whichever cache it fits."""
    parts = np.array_split(np.ones(table_bytes // 4, np.float32), thread_count())
    passes = max(1, 10**9 // table_bytes)
    elapsed = seconds(
        lambda: list(in_threads(lambda part: _add_up(part, passes), parts, len(parts))), 5
    )
    return passes * table_bytes / elapsed


@cache
def multiply_adds_per_second() -> float:
    """NumPy's float32 matrix product at a size that suits it."""
    matrix = np.ones((1536, 1536), np.float32)
    return 1536**3 / seconds(lambda: matrix @ matrix, 5)


def floor(head: str, episodes: headlab.Episodes, most_views: int = 5) -> float:
    """Seconds to read each episode's rows once, or to do its products; solving counts as free."""
    features, shape = episodes.features, episodes.shape
    views = min(most_views, features.views) if head.endswith("-aug") else 0
    supports = shape.supports * max(views, 1)
    products = shape.query_rows * (supports if head == "nn" else shape.ways)
    if head.startswith(("lr", "svm")):
        products += min(supports**2 / 2, 2 * supports * shape.ways)
    reading = (
        4
        * (supports + shape.query_rows)
        / bytes_per_second(features.embeddings.nbytes * (1 + views))
    )
    return len(episodes) * features.dim * max(reading, products / multiply_adds_per_second())
