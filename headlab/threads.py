"""Spreading blocks of work over the cores. Our kernels, like NumPy's, release the GIL."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numba
from threadpoolctl import ThreadpoolController

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")
JOBS_AT_ONCE = 4096


def thread_count() -> int:
    """The cores that this process may use, unless NUMBA_NUM_THREADS says otherwise."""
    return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def in_threads(
    work: Callable[[Job], Outcome], jobs: Sequence[Job], threads: int
) -> Iterator[Outcome]:
    """`map(work, jobs)`, several at a time."""
    if threads == 1 or len(jobs) == 1:
        yield from map(work, jobs)
        return
    with _libraries().limit(limits=1, user_api="blas"), ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(jobs), JOBS_AT_ONCE):
            yield from pool.map(work, jobs[start : start + JOBS_AT_ONCE])
