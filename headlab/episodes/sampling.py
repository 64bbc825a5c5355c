"""Episodes: a recipe for row numbers, which are drawn only when they are needed."""

import os
from dataclasses import asdict
from functools import cached_property
from typing import Any, Literal

import numpy as np

from cache.draws.sampler import Draw
from cache.errors import HeadlabError
from cache.fingerprints import fingerprint
from cache.options import Option, build
from cache.progress import say
from headlab.episodes.features import Features, as_features
from headlab.episodes.pools import make_sampler
from headlab.episodes.protocol import MAX_EPISODES, Protocol
from headlab.threads import in_threads, thread_count

EPISODES_AT_ONCE = 2500


class Episodes:
    """A fixed sequence of episodes. Arrays have a row each, padded with -1 where sizes vary."""

    def __init__(
        self,
        features: Features,
        protocol: Protocol,
        count: int,
        seed: int = 0,
        query_features: Features | None = None,
        drawn: Draw | None = None,
    ) -> None:
        self.features, self.protocol = as_features(features), protocol
        self.query_features = features if query_features is None else as_features(query_features)
        self.seed = Option("seed", int, 0, least=0, most=2**63 - 1).convert(seed)
        self._count = Option("episodes", int, 0, least=1, most=MAX_EPISODES).convert(count)
        self.sampler = make_sampler(features, self.query_features, protocol, self.seed)
        self.shape = self.sampler.shape
        self._drawn = drawn
        if protocol.disjoint and drawn is None:
            fitting = len(self.query_features) // (self.shape.ways * self.shape.queries)
            self._drawn = self.sampler.draw(0, min(self._count, fitting))
            if len(self._drawn.ways) < self._count:
                self._count = len(self._drawn.ways)
                say(
                    f"{self._count} {protocol} episodes that share no image fit in {features.name}."
                )
        elif drawn is None:
            self.draw(0, 1)  # groups that allow no episode show now

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return (
            f"<{len(self):,} {self.protocol} episodes from {self.features.name}, seed {self.seed}>"
        )

    def draw(self, start: int, stop: int) -> Draw:
        """The row numbers of episodes `start` to `stop` - 1."""
        if self._drawn is not None:
            return self._drawn.select(slice(start, stop))
        return self.sampler.draw(start, min(stop, len(self)))

    @cached_property
    def whole(self) -> Draw:
        if self._drawn is not None:  # a copy, since the kernels trust the rows that they are given
            return Draw._make(array.copy() for array in self._drawn)
        whole = Draw.blank(self.shape, len(self))

        def fill(start: int) -> None:
            stop = min(start + EPISODES_AT_ONCE, len(self))
            self.sampler.draw(start, stop, out=whole.select(slice(start, stop)))

        list(in_threads(fill, range(0, len(self), EPISODES_AT_ONCE), thread_count()))
        return whole

    @property
    def support(self) -> np.ndarray:
        """Row numbers in `features`, class by class."""
        return self.whole.support

    @property
    def support_labels(self) -> np.ndarray:
        return self.whole.support_labels

    @property
    def query(self) -> np.ndarray:
        """Row numbers in `query_features`, shuffled."""
        return self.whole.query

    @property
    def query_labels(self) -> np.ndarray:
        """0 .. ways - 1, or -1 for an open-set query."""
        return self.whole.query_labels

    @property
    def classes(self) -> np.ndarray:
        """For each label of each episode, its position in `features.class_names`."""
        return self.whole.classes

    @cached_property
    def fingerprint(self) -> str:
        """Equal for the same episodes of the same features."""
        sources = [self.features.fingerprint, self.query_features.fingerprint]
        return fingerprint(sources, asdict(self.protocol), self.seed, len(self), self._drawn)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write these episodes to a new .npz file, for `headlab.load_episodes`."""
        from headlab.episodes.saving import save_episodes

        save_episodes(self, path)


def as_episodes(given: Any) -> Episodes:
    if not isinstance(given, Episodes):
        raise HeadlabError(
            f"Expected the result of sample_episodes, but got {type(given).__name__}."
        )
    return given


def sample_episodes(
    features: Features,
    ways: int | Literal["all"] = 5,
    shots: int = 1,
    queries: int = 15,
    episodes: int = 10_000,
    seed: int = 0,
    *,
    query_features: Features | None = None,
    **protocol: Any,
) -> Episodes:
    """Draw episodes uniformly. `protocol` takes the other fields of `Protocol`.

    Episode k depends on the labels, the protocol, the seed and k alone.
    """
    fields = {"ways": ways, "shots": shots, "queries": queries} | protocol
    return Episodes(features, build(Protocol, fields, "protocol"), episodes, seed, query_features)
