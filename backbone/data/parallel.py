"""Decoding and examining many pictures on all cores, keeping each one's failure apart."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from backbone.data.decoding import Geometry, Picture, decode, examine, reason
from cache.progress import progress

# Small images spend their time in Python, where threads take turns. Past this many, the start-up
# of processes is repaid.
PROCESSES_FROM = 8000
LARGEST_BATCH = 256
BATCHES_AHEAD = 8  # for each core; joblib itself would decode all, however slowly they are used

Failures = dict[int, str]  # from a picture's position to why it cannot be read
Batch = tuple[slice, np.ndarray, Failures]


@dataclass(frozen=True)
class Survey:
    """What can be learnt about pictures without keeping their pixels."""

    digests: np.ndarray  # uint64 [n], of each file's bytes
    sides: np.ndarray  # int [n]; 0 for a picture that is not square
    failures: Failures


def survey(pictures: Sequence[Picture]) -> Survey:
    """Digest each picture, and find all that cannot be decoded."""
    facts = np.zeros((len(pictures), 2), np.uint64)
    failures: Failures = {}
    for rows, batch, failed in _run("Checking", examine, pictures, [()] * len(pictures), facts[:0]):
        facts[rows] = batch
        failures |= failed
    return Survey(facts[:, 0].copy(), facts[:, 1].astype(np.int64), failures)


def decode_batches(
    pictures: Sequence[Picture], geometry: Geometry, digests: Sequence[int | None] = ()
) -> Iterator[Batch]:
    """uint8 [n, size, size, 3], a few rows at a time and in order. A failure's row is no image."""
    arguments = [(geometry, digest) for digest in digests or [None] * len(pictures)]
    like = np.empty((0, geometry.size, geometry.size, 3), np.uint8)
    return _run("Decoding", decode, pictures, arguments, like)


def describe_failures(failures: Mapping[str, str]) -> str:
    """A line for each picture's name, with its reason."""
    return "".join(f"\n  {name}: {why}" for name, why in failures.items())


def _run(
    what: str,
    work: Callable[..., Any],
    pictures: Sequence[Picture],
    arguments: Sequence[tuple[Any, ...]],
    like: np.ndarray,
) -> Iterator[Batch]:
    """`work(picture, *arguments)` for each picture, as the rows of arrays that are `like` that."""
    cores = max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    step = min(LARGEST_BATCH, len(pictures) // (4 * cores) + 1)
    # Handing an array to another process costs more than working on it here.
    processes = len(pictures) >= PROCESSES_FROM and getattr(pictures[0], "ndim", 1) == 1
    if processes:  # they are reused, and stay in the folder where they started
        here = Path.cwd()
        pictures = [
            each if isinstance(each, np.ndarray) else os.path.join(here, each)  # noqa: PTH118
            for each in pictures
        ]
    calls = [(picture, *rest) for picture, rest in zip(pictures, arguments, strict=True)]
    jobs = (
        joblib.delayed(_batch)(work, calls[start : start + step], start, like)
        for start in range(0, len(calls), step)
    )
    backend = "loky" if processes else "threading"
    pool = joblib.Parallel(cores, backend, return_as="generator", batch_size=1, max_nbytes=None)
    with progress(what=f"{what} images", unit="images", total=len(pictures)) as bar:
        while some := list(islice(jobs, BATCHES_AHEAD * cores)):
            for rows, values, failures in pool(some):
                bar.update(len(values))
                yield rows, values, failures


def _batch(work: Callable[..., Any], calls: list[Any], start: int, like: np.ndarray) -> Batch:
    values, failures = np.zeros((len(calls), *like.shape[1:]), like.dtype), {}
    for row, call in enumerate(calls):
        try:
            values[row] = work(*call)
        except Exception as error:  # image libraries raise all kinds on a damaged file
            failures[start + row] = reason(error)
    return slice(start, start + len(calls)), values, failures
