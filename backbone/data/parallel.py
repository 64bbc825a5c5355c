"""Decoding and examining many pictures on all cores, keeping each one's failure apart."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from backbone.data.decoding import Geometry, Picture, decode, examine, reason
from cache.errors import HeadlabError
from cache.progress import progress

# Small images spend their time in Python, where threads take turns. Past this many, the start-up
# of processes is repaid.
PROCESSES_FROM = 8000
LARGEST_BATCH = 256
BATCHES_AHEAD = 8  # for each core; joblib itself would decode all, however slowly they are used

Failures = dict[int, str]  # from a picture's position to why it cannot be read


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
    processes = len(pictures) >= PROCESSES_FROM
    for rows, batch, failed in _run(examine, pictures, (2,), np.uint64, processes, "Checking"):
        facts[rows] = batch
        failures |= failed
    return Survey(facts[:, 0].copy(), facts[:, 1].astype(np.int64), failures)


def decode_all(pictures: Sequence[Picture], geometry: Geometry) -> tuple[np.ndarray, Failures]:
    """uint8 [n, size, size, 3], and the failures, whose rows hold no image and must not be used."""
    pixels = np.empty((len(pictures), geometry.size, geometry.size, 3), np.uint8)
    failures: Failures = {}
    for rows, batch, failed in decode_batches(pictures, geometry):
        pixels[rows] = batch
        failures |= failed
    return pixels, failures


def decode_batches(
    pictures: Sequence[Picture], geometry: Geometry
) -> Iterator[tuple[slice, np.ndarray, Failures]]:
    """`decode_all` a few rows at a time, in order."""
    work, shape = partial(decode, geometry=geometry), (geometry.size, geometry.size, 3)
    return _run(work, pictures, shape, np.uint8, len(pictures) >= PROCESSES_FROM, "Decoding")


def describe_failures(failures: Mapping[str, str]) -> str:
    """A line for each picture's name, with its reason."""
    return "".join(f"\n  {name}: {why}" for name, why in failures.items())


def unreadable(failures: Mapping[str, str]) -> HeadlabError:
    return HeadlabError(
        f"Cannot read {len(failures):,} of the images. Replace them, or leave them out with "
        f"--skip-unreadable:{describe_failures(failures)}"
    )


def _run(
    work: Callable[[Picture], Any],
    pictures: Sequence[Picture],
    shape: tuple[int, ...],
    dtype: type,
    processes: bool,
    what: str,
) -> Iterator[tuple[slice, np.ndarray, Failures]]:
    cores = max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    step = min(LARGEST_BATCH, len(pictures) // (4 * cores) + 1)
    # Handing an array to another process costs more than working on it here.
    processes = processes and getattr(pictures[0], "ndim", 1) == 1
    if processes:  # they are reused, and stay in the folder where they started
        here = Path.cwd()
        pictures = [
            each if isinstance(each, np.ndarray) else os.path.join(here, each)  # noqa: PTH118
            for each in pictures
        ]
    jobs = (
        joblib.delayed(_batch)(work, pictures[start : start + step], start, shape, dtype)
        for start in range(0, len(pictures), step)
    )
    backend = "loky" if processes else "threading"
    pool = joblib.Parallel(cores, backend, return_as="generator", batch_size=1, max_nbytes=None)
    with progress(what=f"{what} images", unit="images", total=len(pictures)) as bar:
        while some := list(islice(jobs, BATCHES_AHEAD * cores)):
            for rows, values, failures in pool(some):
                bar.update(len(values))
                yield rows, values, failures


def _batch(
    work: Callable[[Picture], Any],
    pictures: Sequence[Picture],
    start: int,
    shape: tuple[int, ...],
    dtype: type,
) -> tuple[slice, np.ndarray, Failures]:
    values: np.ndarray = np.zeros((len(pictures), *shape), dtype)
    failures = {}
    for row, picture in enumerate(pictures):
        try:
            values[row] = work(picture)
        except Exception as error:  # image libraries raise all kinds on a damaged file
            failures[start + row] = reason(error)
    return slice(start, start + len(pictures)), values, failures
