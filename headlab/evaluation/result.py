"""One head's result on some episodes, and the calls that make it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from headlab.contract.head import Head
from headlab.contract.spec import as_head
from headlab.episodes.sampling import Episodes, as_episodes
from headlab.evaluation.preparing import check, prepare
from headlab.evaluation.record import Record
from headlab.evaluation.scoring import HeadError, score


def ci95(values: np.ndarray) -> float:
    """The customary half-width: 1.96 standard errors of the mean. One value has none."""
    return float(1.96 * values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.nan


@dataclass(eq=False, repr=False)
class Result:
    """Accuracies are in percent. `head` is prepared, and can be scored again as it is."""

    head: Head
    episodes: Episodes
    record: Record

    def __repr__(self) -> str:
        return (
            f"{self.head.label}: {self.accuracy:.2f} ± {self.ci95:.2f} % "
            f"over {len(self.episodes):,} {self.episodes.protocol} episodes"
        )

    @property
    def per_episode(self) -> np.ndarray:
        return self.record.accuracy

    @property
    def accuracy(self) -> float:
        return float(self.per_episode.mean())

    @property
    def ci95(self) -> float:
        """Covers the draw of episodes from these images, and not other classes or retraining."""
        return ci95(self.per_episode)

    @property
    def auroc(self) -> float | None:
        """How well the top score tells known from open-set queries, where there are any."""
        return float(self.record.auroc.mean()) if len(self.record.auroc) else None

    @property
    def seconds(self) -> float:
        return self.record.seconds

    @cached_property
    def predictions(self) -> np.ndarray:
        """int [episodes, queries]. A long run keeps only the first, and is scored again."""
        if len(self.record.predictions) == len(self.episodes):
            return self.record.predictions
        return _succeeded(score([self.head], self.episodes, kept=len(self.episodes))[0]).predictions


def evaluate(head: Any, episodes: Episodes, *, device: str = "auto") -> Result:
    """Prepare and score a SPEC, a head, a scikit-learn classifier, a function or a torch module."""
    ready = prepare(as_head(head), as_episodes(episodes), device)
    return Result(ready, episodes, _succeeded(score([ready], episodes)[0]))


def evaluate_all(
    heads: Sequence[Head], episodes: Episodes, *, device: str = "auto"
) -> list[Result | HeadError]:
    """`evaluate` for several heads, which share what work they can. A failure is returned."""
    for head in heads:
        check(head, as_episodes(episodes))
    prepared = [try_to_prepare(head, episodes, device) for head in heads]
    ready = [head for head in prepared if isinstance(head, Head)]
    outcomes = {
        id(head): record if isinstance(record, HeadError) else Result(head, episodes, record)
        for head, record in zip(ready, score(ready, episodes), strict=True)
    }
    return [head if isinstance(head, HeadError) else outcomes[id(head)] for head in prepared]


def try_to_prepare(head: Head, episodes: Episodes, *where: Any) -> Head | HeadError:
    """`prepare`, with a failure returned so that other heads can go on."""
    try:
        return prepare(head, episodes, *where)
    except Exception as cause:
        return HeadError.of(head, "while preparing", cause)


def _succeeded(outcome: Record | HeadError) -> Record:
    if isinstance(outcome, HeadError):
        raise outcome
    return outcome
