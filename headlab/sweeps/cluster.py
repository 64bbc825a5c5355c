"""Scoring on a Dask cluster. A worker gets a store's path and a range of episodes."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import cloudpickle

from cache.draws.sampler import Draw
from cache.errors import HeadlabError
from cache.progress import progress, say
from cache.store import Store
from headlab.contract.head import Head
from headlab.episodes.features import Features
from headlab.episodes.protocol import Protocol
from headlab.episodes.sampling import Episodes
from headlab.evaluation.record import Record
from headlab.evaluation.scoring import HeadError, block_of, score
from headlab.sweeps.running import Scorer
from headlab.sweeps.trials import OnSupport
from headlab.version import code_version

CONNECT_SECONDS = 10
RANGES_A_THREAD = 4  # enough to even out the load, and to lose little with a worker
Source = tuple[str, str, str]  # a store's location, its fingerprint, and a split


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to draw the same episodes."""

    support: Source
    query: Source
    protocol: Protocol
    count: int
    seed: int
    drawn: Draw | None  # replayed and disjoint episodes do not follow from their numbers alone
    on_support: bool
    code: str

    @classmethod
    def of(cls, episodes: Episodes) -> "Recipe":
        drawn_from = episodes.episodes if isinstance(episodes, OnSupport) else episodes
        return cls(
            _source(drawn_from.features),
            _source(drawn_from.query_features),
            episodes.protocol,
            len(episodes),
            episodes.seed,
            drawn_from._drawn,
            drawn_from is not episodes,
            code_version(),
        )

    def episodes(self) -> Episodes:
        if self.code != code_version():
            raise HeadlabError("A worker has another version of headlab. Install the same on all.")
        sources = _features(self.support), _features(self.query)
        queried = None if self.query == self.support else sources[1]
        made = Episodes(sources[0], self.protocol, self.count, self.seed, queried, self.drawn)
        return OnSupport(made) if self.on_support else made


@contextmanager
def connect(address: str) -> Iterator[Scorer]:
    """A stand-in for `score` that runs on the workers of the scheduler at `address`."""
    try:
        from distributed import Client
    except ImportError:
        raise HeadlabError("--scheduler needs Dask: pip install 'headlab[cluster]'.") from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise HeadlabError(f"No Dask scheduler answers at {address!r}: {error}") from None
    with client:
        if not client.nthreads():
            say(f"The scheduler at {address} has no workers yet. Waiting for one.")
            client.wait_for_workers(1)
        yield partial(_score_on, client)


def _score_on(client: Any, heads: Sequence[Head], episodes: Episodes) -> list[Record | HeadError]:
    from distributed import as_completed

    names = ", ".join(head.label for head in heads)
    try:
        packed = cloudpickle.dumps((list(heads), Recipe.of(episodes)))
    except Exception as error:
        say(f"{names} cannot be sent to workers ({error}), and is scored here.")
        return score(heads, episodes)
    ranges = RANGES_A_THREAD * max(1, sum(client.nthreads().values()))
    block = max(block_of(head, episodes) for head in heads)  # ranges are cut as a local run is
    size = block * math.ceil(len(episodes) / ranges / block)
    with warnings.catch_warnings():
        # As a task and not as scattered data, the weights outlive the worker that holds them.
        warnings.filterwarnings("ignore", "Sending large graph")
        shared = client.submit(bytes, packed, pure=False)
    futures = [
        client.submit(_score_range, shared, start, start + size, pure=False)
        for start in range(0, len(episodes), size)
    ]
    what = f"{episodes.protocol} on the cluster"
    finished = as_completed(futures, loop=client.loop)
    list(progress(finished, what=what, unit="ranges", total=len(futures)))
    try:
        parts = client.gather(futures)
    except HeadlabError:
        raise
    except Exception as error:  # a module that workers lack, or a head that kills each of them
        return [HeadError.of(head, "on the cluster", error) for head in heads]
    return [_joined(outcomes) for outcomes in zip(*parts, strict=True)]


def _joined(outcomes: Sequence[Any]) -> Record | HeadError:
    failure = next((outcome for outcome in outcomes if isinstance(outcome, str)), None)
    return Record.join(list(outcomes)) if failure is None else HeadError(failure)


def _score_range(packed: bytes, start: int, stop: int) -> list[Record | str]:
    """Runs on a worker, with heads of its own, so that no two threads share one."""
    heads, recipe = cloudpickle.loads(packed)
    outcomes = score(heads, recipe.episodes(), start, stop, threads=1)
    return [str(outcome) if isinstance(outcome, HeadError) else outcome for outcome in outcomes]


def _source(features: Features) -> Source:
    assert features.store and features.split
    return features.store.location, features.store.fingerprint, features.split


@lru_cache(maxsize=4)
def _features(source: Source) -> Features:
    location, fingerprint, split = source
    try:
        store = Store(location)
    except HeadlabError as error:
        raise HeadlabError(f"Workers need the store at the same path or URL. {error}") from None
    if store.fingerprint != fingerprint:
        raise HeadlabError(f"A worker finds another store at {location}.")
    features = Features.from_store(store, split, allow_seen=True)  # the sweep has checked that
    features.embeddings  # noqa: B018 - damage is the store's fault, and not a head's
    return features
