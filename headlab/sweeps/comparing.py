"""Is this head really better? Paired differences on the same episodes, from Python."""

from collections.abc import Iterable
from typing import Any

from cache.errors import HeadlabError
from headlab.episodes.sampling import Episodes, as_episodes
from headlab.evaluation.result import Result
from headlab.stats.results import Comparison
from headlab.stats.summary import summarise
from headlab.sweeps.cells import Cells
from headlab.sweeps.contenders import contenders_of, listed
from headlab.sweeps.contest import Contest
from headlab.sweeps.options import SweepOptions
from headlab.sweeps.running import run


def compare(
    heads: Iterable[Any],
    episodes: Episodes | None = None,
    *,
    baseline: str | None = None,
    training_seeds: int = 1,
    val_episodes: int | None = None,
    score_support: bool = False,
    device: str = "auto",
) -> Comparison:
    """Score heads on the same episodes, and set each against `baseline`, by default the first.

    A head is anything that `evaluate` takes, a grid, or a finished `Result`, which can stand in
    for `episodes`. One that fails is named under the table and in `failures`; the rest are kept.
    """
    given = listed(heads)
    finished = [thing for thing in given if isinstance(thing, Result)]
    if episodes is None and finished:
        episodes = finished[0].episodes
    episodes = as_episodes(episodes)
    for result in finished:
        if result.episodes.fingerprint != episodes.fingerprint:
            raise HeadlabError(
                f"{result.head.label} was scored on other episodes, so it cannot be paired: "
                f"{result.episodes!r}, and not {episodes!r}."
            )
    options = SweepOptions(
        baseline=baseline,
        training_seeds=training_seeds,
        val_episodes=val_episodes,
        score_support=score_support,
        device=device,
    )
    contest, cells = Contest(episodes, contenders_of(given, options), options), Cells()
    for contender in contest.contenders:
        if contender.result:
            (summary,) = summarise([contender.result.record], episodes)
            cells.keep(contest.keys(contender, "test")[0], summary)
    run([contest], cells, options.device)
    comparison = contest.comparison(cells)
    if not comparison.entries:
        raise next(iter(cells.failures.values()))
    return comparison
