"""The options of a sweep. Light to import, since `--help` is made from them."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

from cache.options import Checked, option, options_of
from headlab.episodes.protocol import MAX_EPISODES, Protocol

MAX_SETTINGS = 1000


def _as_in_protocol(name: str) -> Any:
    return copy.copy(Protocol.__dataclass_fields__[name])


@dataclass(frozen=True)
class SweepOptions(Checked):
    split: str = option("test", "The split to draw episodes from.")
    ways: tuple[int | Literal["all"], ...] = option(
        (5,), "Classes in an episode, or 'all'.", least=2
    )
    shots: tuple[int, ...] = option((1, 5), "Support images of each class.", least=1)
    queries: int = _as_in_protocol("queries")
    episodes: int = option(10_000, "Episodes in each setting.", least=1, most=MAX_EPISODES)
    seed: int = option(0, "Seed of the episodes.", least=0, most=2**63 - 1)
    max_ways: int | None = _as_in_protocol("max_ways")
    max_shots: int | None = _as_in_protocol("max_shots")
    dirichlet: float | None = _as_in_protocol("dirichlet")
    open_ways: int = _as_in_protocol("open_ways")
    disjoint: bool = _as_in_protocol("disjoint")
    query_store: str | None = option(None, "Draw the queries from this store.")
    query_split: str | None = option(None, "Draw the queries from this split.")
    replay: tuple[str, ...] = option((), "Saved episode files, to score in place of new draws.")
    save_episodes: bool = option(False, "Also write the episodes to files that --replay reads.")
    baseline: str | None = option(None, "The head that differences are taken from [the first].")
    head_defaults: tuple[str, ...] = option(
        (), "key=value, for every head that has that option and whose SPEC does not set it."
    )
    training_seeds: int = option(
        1, "Train each head that has a seed this many times.", least=1, most=1000
    )
    val_episodes: int | None = option(
        None, "Validation episodes for a grid [as --episodes].", least=1, most=MAX_EPISODES
    )
    score_support: bool = option(False, "Also score each head on its own support.")
    allow_seen: bool = option(False, "Score classes that the backbone or a head was trained on.")
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    scheduler: str | None = option(None, "The address of a Dask scheduler to score on.")

    def protocols(self) -> list[Protocol]:
        """One for each pair of ways and shots."""
        names = options_of(Protocol).keys() - {"ways", "shots"}
        shared = {name: getattr(self, name) for name in names}
        return [
            Protocol(ways, shots, **shared)
            for ways in dict.fromkeys(self.ways)
            for shots in dict.fromkeys(self.shots)
        ]
