"""The contract that every head keeps, ours or a user's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, dataclass_transform, get_args

import numpy as np

from cache.draws.sampler import Shape
from cache.errors import HeadlabError, unknown
from cache.options import Checked, options_of
from headlab.episodes.batch import Batch
from headlab.episodes.features import Features
from headlab.episodes.protocol import Protocol
from headlab.episodes.sampling import Episodes

ScoreKind = Literal["logits", "probabilities", "ranks"]


@dataclass(frozen=True)
class Setting:
    """What a head is being prepared for."""

    protocol: Protocol = Protocol()  # its `ways` is a number here, never "all"
    device: str = "auto"
    folder: Path | None = None  # where heads that train may keep, resume and reuse their work
    dim: int = 0  # of the features
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)  # learned beside the backbone


@dataclass(frozen=True)
class Origin:
    """What a prepared head has learned from."""

    backbone_fingerprint: str | None
    base_classes: tuple[str, ...]
    validation_classes: tuple[str, ...]


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(field,))
class Head(Checked):
    """A way to classify queries from a few labelled examples.

    A subclass is made a dataclass, whose annotated fields are its options. It defines `scores`,
    and `prepare` if it learns or tunes. The first line of its docstring describes it in listings.
    """

    name: ClassVar[str] = ""
    transductive: ClassVar[bool] = False  # a query's scores may depend on the other queries
    class_order_dependent: ClassVar[bool] = False
    fixed_ways: ClassVar[bool] = False  # it serves only the ways that it was prepared for
    needs_views: ClassVar[bool] = False
    needs_base: ClassVar[bool] = False
    needs_validation: ClassVar[bool] = False
    # Calibration is measured for logits and probabilities.
    scores_are: ClassVar[ScoreKind] = "ranks"
    # Whether `scores` may run in several threads at once. Torch spreads its own work.
    threadsafe: ClassVar[bool] = False
    threads_per_core: ClassVar[int] = 1

    setting: Setting = Setting()  # set before `prepare`
    origin: Origin | None = None  # set after it
    spec: str = ""

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, kw_only=True)

    def prepare(self, base: Features | None, validation: Features | None) -> None:
        """Learn from the base classes, and tune on the validation classes, for `self.setting`."""

    def scores(self, batch: Batch) -> np.ndarray:
        """[B, Q, ways], highest for the class chosen."""
        raise NotImplementedError(f"{type(self).__name__} does not define scores(batch)")

    def check(self, episodes: Episodes) -> None:
        """Raise a HeadlabError, before any long work, if this head cannot run on these episodes."""
        features, fresh = episodes.features, self.origin is None
        if self.scores_are not in get_args(ScoreKind):
            raise unknown(f"scores_are for {self.label}", str(self.scores_are), get_args(ScoreKind))
        if self.needs_views and not features.views:
            raise HeadlabError(f"{self.label} needs augmented views, and {features.name} has none.")
        source = features.store.name if features.store else features.name
        if fresh and self.needs_base and features.base is None:
            raise HeadlabError(f"{self.label} needs base classes, and {source} has no train split.")
        if fresh and self.needs_validation and features.validation is None:
            raise HeadlabError(
                f"{self.label} needs validation classes, and {source} has no val split."
            )
        ways = episodes.shape.ways if fresh else self.setting.protocol.ways
        if self.fixed_ways and not episodes.shape.ways == episodes.shape.max_ways == ways:
            raise HeadlabError(
                f"{self.label} serves {ways} ways only, and not {episodes.protocol}."
            )

    def block_size(self, shape: Shape, dim: int) -> int:
        """About how many episodes to score at once, so that they stay in the processor's cache."""
        return 2**21 // ((shape.supports + shape.query_rows) * dim)

    def views_used(self, available: int) -> int:
        """How many augmented views of the support it reads, for the record."""
        return 0

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in options_of(type(self))}

    @property
    def label(self) -> str:
        """The SPEC that this head was made from, or else its name and its changed options."""
        known = options_of(type(self))
        changed = [
            f"{key}={value}"
            for key, value in self.options.items()
            if hasattr(value, "shape") or value != known[key].default
        ]
        return self.spec or ":".join(
            [vars(type(self)).get("name") or type(self).__name__, *changed]
        )


class LinearHead(Head):
    """A head whose scores are `query @ W.T + b`."""

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """W [B, ways, d] and b [B, ways], from the support alone."""
        raise NotImplementedError(f"{type(self).__name__} does not define weights(batch)")

    def scores(self, batch: Batch) -> np.ndarray:
        weights, biases = self.weights(batch)
        return batch.as_scores(batch.project(weights), biases)
