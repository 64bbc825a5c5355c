"""The choices behind `auto`, tried one at a time on validation episodes."""

import math
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from cache.draws.sampler import Pool
from cache.errors import HeadlabError
from cache.progress import progress, say
from headlab.episodes.features import Features
from headlab.episodes.protocol import Protocol
from headlab.episodes.sampling import Episodes
from headlab.evaluation.result import evaluate
from headlab.tuning.discriminants import (
    KernelMap,
    LinearDiscriminant,
    LinearMap,
    kernel_discriminant,
    unit,
)

BASE_ROWS = 40_000
VALIDATION_ROWS = 12_000
VALIDATION_QUERIES = 200_000
CLASSIFIERS = ("cosine", "proto", "lr:C=10", "lda")


@dataclass(frozen=True)
class Choices:
    """The defaults serve where there are base classes and no validation classes."""

    views: int = 0  # augmented views averaged with the clean one
    learned: bool = True  # whether the base classes are used at all, and so the next four
    power: float = 1.0  # of each feature, keeping its sign
    within: float = 1.0  # shrinkage of the scatter within classes
    between: float = 1.5  # and of that between them
    kernel: float = 0.0  # the kernel embedding's weight beside the linear one
    classifier: str = "proto"

    @property
    def maps(self) -> "Choices":
        """Equal for choices that differ only in how the embedding's parts are used."""
        return replace(self, kernel=bool(self.kernel), classifier="")


# In this order, since the kernel embedding is costly and is built on the linear one.
STEPS: dict[str, tuple[Any, ...]] = {
    "within": (0.25, 0.5, 1.0, 2.0, 5.0, math.inf),
    "between": (0.25, 0.6, 1.5, 4.0, math.inf),
    "power": (1.0, 0.5),
    "kernel": (0.0, 0.3, 0.5, 0.7, 1.0, 1.5),
    "classifier": CLASSIFIERS,
}
UNTUNED_KERNEL = 0.6
Parts = tuple[np.ndarray, np.ndarray | None]  # rows under the linear map, and under the kernel's


@dataclass(frozen=True)
class Embedding:
    power: float = 1.0
    linear: LinearMap | None = None
    kernel: KernelMap | None = None
    kernel_weight: float = 0.0

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self.joined(*self.parts(rows))

    def parts(self, rows: np.ndarray) -> Parts:
        rows = unit(rows if self.power == 1 else np.sign(rows) * np.abs(rows) ** self.power)
        rows = self.linear(rows) if self.linear else rows
        return rows, self.kernel(rows) if self.kernel else None

    def joined(self, linear: np.ndarray, kernel: np.ndarray | None) -> np.ndarray:
        return linear if kernel is None else unit(np.hstack([linear, self.kernel_weight * kernel]))


class _Builder:
    """Embeddings from the base classes, keeping the costly parts between trials."""

    def __init__(self, base: Features | None) -> None:
        self.base = base
        self._discriminants: dict[tuple[int, float], LinearDiscriminant] = {}
        self._kernels: dict[Choices, KernelMap] = {}

    def embedding(self, choices: Choices) -> Embedding:
        if self.base is None or not choices.learned:
            return Embedding()
        if (key := (choices.views, choices.power)) not in self._discriminants:
            sample = _spread_over_classes(self.base, BASE_ROWS, 2)
            rows = Embedding(choices.power)(
                self.base.table.averaged(choices.views).embeddings[sample]
            )
            self._discriminants[key] = LinearDiscriminant(rows, self.base.labels[sample])
        fitted = self._discriminants[key]
        linear = fitted.map(choices.within, choices.between)
        if choices.kernel and choices.maps not in self._kernels:
            self._kernels[choices.maps] = kernel_discriminant(linear(fitted.rows), fitted.labels)
        return Embedding(choices.power, linear, self._kernels.get(choices.maps), choices.kernel)


def choose(
    base: Features | None, validation: Features | None, protocol: Protocol, views: int
) -> tuple[Choices, Embedding]:
    """The best choices for episodes like `protocol`, averaging up to `views` augmented views."""
    builder = _Builder(base)
    plain = Choices(views=views, learned=False, classifier="lr:C=10")
    trial = _Trial.fitting(validation, protocol) if validation else None
    if trial is None:
        if validation:
            say(f"No episode fits {validation.name}, so auto keeps its fixed choices.")
        best = Choices(views=views, kernel=UNTUNED_KERNEL) if base else plain
        return best, builder.embedding(best)

    @cache
    def accuracy(choices: Choices) -> float:
        return trial.accuracy(choices, builder.embedding(choices))

    plains = [
        replace(plain, views=used, classifier=name) for used in {0, views} for name in CLASSIFIERS
    ]
    plain = best = max(plains, key=accuracy)
    if base:
        best = Choices(views=plain.views)
        for name, values in progress(STEPS.items(), what="Tuning auto", unit="choices"):
            best = max((replace(best, **{name: value}) for value in values), key=accuracy)
        best = max(plain, best, key=accuracy)
    return best, builder.embedding(best)


@dataclass
class _Trial:
    """The validation episodes on which all choices are compared."""

    validation: Features
    rows: np.ndarray
    protocol: Protocol
    _latest: dict[Choices, Parts] = field(default_factory=dict)

    @classmethod
    def fitting(cls, validation: Features, wanted: Protocol) -> "_Trial | None":
        """As near to `wanted` as these classes allow, or None if they allow no episode."""
        sizes = np.bincount(validation.labels)
        # The smallest quarter of the classes do not set the episodes' size, and may be left out.
        smallest = int(np.quantile(sizes, 0.25, method="higher"))
        most_shots = min(wanted.max_shots or wanted.shots, smallest - max(1, smallest // 4))
        rows = _spread_over_classes(validation, VALIDATION_ROWS, 2 * (most_shots + 15))
        large = sizes >= min(smallest, most_shots + 15)
        rows = rows[large[validation.labels[rows]]]
        try:
            protocol = Protocol(
                ways=min(int(wanted.ways), int(large.sum()), 50),
                shots=min(wanted.shots, most_shots),
                max_shots=most_shots,
                queries=min(15, smallest - most_shots),
            )
            trial = cls(validation, rows, protocol)
            trial.accuracy(Choices(learned=False), Embedding())
        except HeadlabError:
            return None
        return trial

    def accuracy(self, choices: Choices, embedding: Embedding) -> float:
        source, protocol = self.validation, self.protocol
        if choices.maps not in self._latest:
            rows = source.table.averaged(choices.views).embeddings[self.rows]
            self._latest = {choices.maps: embedding.parts(rows)}
        features = Features(
            embedding.joined(*self._latest[choices.maps]),
            source.labels[self.rows],
            groups=None if source.groups is None else source.groups[self.rows],
        )
        count = VALIDATION_QUERIES // (int(protocol.ways) * max(protocol.queries, protocol.shots))
        return evaluate(choices.classifier, Episodes(features, protocol, max(count, 10))).accuracy


def _spread_over_classes(features: Features, budget: int, fewest: int) -> np.ndarray:
    """About `budget` rows, evenly spaced in each class, and at least `fewest` where it has them."""
    pool = Pool.of(features.labels)
    each = max(budget // len(pool.sizes), fewest)
    picks = [
        start + np.arange(min(each, size)) * size // min(each, size)
        for start, size in zip(pool.starts, pool.sizes, strict=False)
    ]
    return pool.rows[np.concatenate(picks)]
