"""The options of a sweep. Light to import, since `--help` is made from them."""

from dataclasses import dataclass
from typing import Literal

from cache.errors import HeadlabError
from cache.options import Checked, option, option_as_in, options_of
from headlab.episodes.protocol import MAX_EPISODES, Protocol

MAX_SETTINGS = 1000


@dataclass(frozen=True)
class SweepOptions(Checked):
    split: str = option("test", "The split to draw episodes from.")
    ways: tuple[int | Literal["all"], ...] = option(
        (5,), "Classes in an episode, or 'all'.", least=2
    )
    shots: tuple[int, ...] = option((1, 5), "Support images of each class.", least=1)
    queries: int = option_as_in(Protocol, "queries")
    episodes: int = option(10_000, "Episodes in each setting.", least=1, most=MAX_EPISODES)
    seed: int = option(0, "Seed of the episodes.", least=0, most=2**63 - 1)
    max_ways: int | None = option_as_in(Protocol, "max_ways")
    max_shots: int | None = option_as_in(Protocol, "max_shots")
    dirichlet: float | None = option_as_in(Protocol, "dirichlet")
    open_ways: int = option_as_in(Protocol, "open_ways")
    disjoint: bool = option_as_in(Protocol, "disjoint")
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
    allow_seen: bool = option(False, "Score classes that trained or tuned the backbone or a head.")
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    scheduler: str | None = option(None, "The address of a Dask scheduler to score on.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < len(self.ways) * len(self.shots) <= MAX_SETTINGS:
            raise HeadlabError(f"Ways and shots must make between 1 and {MAX_SETTINGS:,} settings.")

    def protocols(self) -> list[Protocol]:
        """One for each pair of ways and shots."""
        names = options_of(Protocol).keys() - {"ways", "shots"}
        shared = {name: getattr(self, name) for name in names}
        return [
            Protocol(ways, shots, **shared)
            for ways in dict.fromkeys(self.ways)
            for shots in dict.fromkeys(self.shots)
        ]
