"""Fitting any inductive head to labelled embeddings: one episode whose support is all of them."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from cache.draws.sampler import Shape
from cache.errors import HeadlabError
from headlab.contract.head import Head, LinearHead
from headlab.episodes.batch import Batch
from headlab.episodes.features import Features
from headlab.episodes.protocol import Protocol
from headlab.episodes.sampling import Episodes
from headlab.episodes.table import Table
from headlab.evaluation.preparing import prepare
from headlab.models.model import Linear, Scorer

SIMILARITIES_AT_ONCE = 2**24
LEAST_PROBABILITY = 1e-6
MARGIN_ROWS = 2000
TUNING_WAYS, TUNING_SHOTS = 5, 20  # at most: base and validation classes must hold such episodes


@dataclass(frozen=True)
class Examples:
    """Labelled rows as plain arrays. Every class has some."""

    unit: np.ndarray  # [view, n, d], with the clean view first
    norms: np.ndarray  # [view, n]
    labels: np.ndarray  # [n], from 0

    @classmethod
    def of(cls, features: Features) -> "Examples":
        unit = np.concatenate([features.embeddings[None], features.augmented()])
        return cls(unit, features.norms, features.labels)

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.labels)

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(self.unit[:, rows], self.norms[:, rows], self.labels[rows])

    def clean(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.unit[0, rows], self.norms[0, rows]

    def batch(self, unit: np.ndarray, norms: np.ndarray) -> Batch:
        """These as the support of some queries. Unlike `Batch.of`, it keeps views and norms."""
        rows = np.argsort(self.labels, kind="stable")[None]
        support = Table.of(self.unit, self.norms), rows, self.labels[rows]
        queries = Table.of(unit[None], norms[None]), np.arange(len(unit))[None]
        return Batch(*support, *queries, len(self.sizes))

    def as_support(self) -> Batch:
        """For what needs no queries. A batch must have one all the same."""
        return self.batch(*self.clean(np.arange(1)))

    def centres(self) -> np.ndarray:
        means = self.as_support().means[0][0, :, : self.unit.shape[2]]
        return means / np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1e-20)


@dataclass(frozen=True)
class Refitted:
    """A head without weights, which works from its examples each time."""

    head: Head
    examples: Examples
    scale: float = 1.0

    def logits(self, unit: np.ndarray, norms: np.ndarray) -> np.ndarray:
        step = SIMILARITIES_AT_ONCE // len(self.examples.labels) + 1
        parts = (slice(start, start + step) for start in range(0, len(unit), step))
        batches = (self.examples.batch(unit[part], norms[part]) for part in parts)
        scores = np.concatenate([self.head.scores(batch)[0] for batch in batches], dtype=unit.dtype)
        if self.head.scores_are == "probabilities":
            scores = np.log(np.maximum(scores, LEAST_PROBABILITY))
        return self.scale * scores

    def scaled(self, factor: float) -> "Refitted":
        return replace(self, scale=self.scale * factor)


def fit_head(head: Head, examples: Examples) -> Scorer:
    """A scorer that gives the examples' own classes a lead of 1 over the rest, on average.

    On that scale one temperature serves a fold and the whole set, and is much alike everywhere.
    """
    scorer: Scorer = Refitted(head, examples)
    if isinstance(head, LinearHead):
        with suppress(HeadlabError):  # some have no W as prepared; a real fault recurs in `scores`
            weights, biases = head.weights(examples.as_support())
            scorer = Linear(np.array(weights[0], np.float32), np.array(biases[0], np.float32))
    sizes, order = examples.sizes, np.argsort(examples.labels, kind="stable")
    rank = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
    rows = order[rank <= MARGIN_ROWS // len(sizes)]
    logits = scorer.logits(*examples.clean(rows))
    if logits.shape != (len(rows), len(sizes)) or not np.isfinite(logits).all():
        raise HeadlabError(
            f"{head.label} must give a finite score for each query and class. "
            "headlab.check_head says more."
        )
    own = logits[np.arange(len(rows)), examples.labels[rows]]
    lead = float((own - logits.mean(1)).mean()) * len(sizes) / (len(sizes) - 1)
    return scorer.scaled(1 / lead) if lead > 1e-12 else scorer


class _WholeSupport(Episodes):
    """What heads are checked and prepared for. Nothing is drawn, so one row a class will do."""

    def __init__(self, features: Features, ways: int, shots: int) -> None:
        self.features = self.query_features = features
        self.protocol, self.seed = Protocol(ways, min(shots, TUNING_SHOTS)), 0
        self.shape = Shape.balanced(ways, shots, 1)


def require_inductive(head: Head) -> None:
    if head.transductive:
        raise HeadlabError(
            f"{head.label} is transductive: its answer for one image depends on the others. "
            "A classifier needs an inductive head."
        )


def ready(head: Head, features: Features, device: str = "auto") -> Head:
    """A copy of `head`, prepared to take all of `features` as its support."""
    require_inductive(head)
    classes = len(features.class_names)
    learns = features.base is not None or features.validation is not None
    ways = min(classes, TUNING_WAYS) if learns and not head.fixed_ways else classes
    return prepare(head, _WholeSupport(features, ways, len(features) // classes), device)
