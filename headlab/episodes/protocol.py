"""How episodes are shaped."""

from dataclasses import dataclass
from typing import Literal

from cache.errors import HeadlabError
from cache.options import Checked, option

MAX_EPISODES = 100_000_000
MAX_EPISODE_ROWS = 1_000_000
MAX_EPISODE_SCORES = 500_000_000


@dataclass(frozen=True)
class Protocol(Checked):
    ways: int | Literal["all"] = option(5, "Classes in an episode, or 'all'.", least=2)
    shots: int = option(1, "Support images of each class.", least=1)
    queries: int = option(15, "Query images of each class.", least=1)
    max_ways: int | None = option(None, "Vary the ways, uniformly up to this.", least=2)
    max_shots: int | None = option(None, "Vary each class's shots, uniformly up to this.", least=1)
    dirichlet: float | None = option(
        None, "Unbalance the queries by a Dirichlet of this concentration.", least=0.01, most=1e6
    )
    open_ways: int = option(0, "Further classes that give queries but no support.", least=0)
    disjoint: bool = option(False, "Draw episodes that share no image, as many as fit.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_ways is not None and (self.ways == "all" or self.max_ways < self.ways):
            raise HeadlabError(f"max_ways is {self.max_ways}, which is under ways ({self.ways}).")
        if self.max_shots is not None and self.max_shots < self.shots:
            raise HeadlabError(
                f"max_shots is {self.max_shots}, which is under shots ({self.shots})."
            )

    def __str__(self) -> str:
        ways = f"{self.ways}" + (f"-to-{self.max_ways}" if self.max_ways else "")
        shots = f"{self.shots}" + (f"-to-{self.max_shots}" if self.max_shots else "")
        return f"{ways}-way {shots}-shot"
