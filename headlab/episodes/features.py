"""Labelled, unit-length features, from a store or from arrays."""

import copy
import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from cache.draws.groups import group_numbers
from cache.errors import HeadlabError, listing
from cache.fingerprints import fingerprint
from cache.layout import Items, normalise
from cache.store import Store
from headlab.episodes.table import Table


class Features:
    """One split's features.

    `array` is [n, d], or [view, n, d] with the clean view first, and is normalised here. `labels`
    [n] may be numbers or names; with `class_names` they are positions in it. `base` and
    `validation` are the features of other classes, for heads that learn or tune.
    """

    store: Store | None = None
    split: str | None = None
    allow_seen = False

    def __init__(
        self,
        array: Any,
        labels: Any,
        *,
        class_names: Sequence[str] | None = None,
        ids: Sequence[str] | None = None,
        groups: Any = None,
        base: "Features | None" = None,
        validation: "Features | None" = None,
    ) -> None:
        raw = np.asarray(array)
        if raw.ndim not in (2, 3) or not raw.size or raw.dtype.kind not in "fiub":
            raise HeadlabError(
                f"Features are numbers of shape [n, d] or [view, n, d], but got {raw.dtype} "
                f"of shape {list(raw.shape)}."
            )
        unit, norms = normalise(raw.reshape(-1, *raw.shape[-2:]), "The feature array")
        rows = unit.shape[1]
        for name, values in (("labels", labels), ("ids", ids), ("groups", groups)):
            if values is not None and np.shape(values) != (rows,):
                raise HeadlabError(
                    f"Expected {rows} {name}, one a row, but got shape {list(np.shape(values))}."
                )
        present, numbered = _number(labels, "labels")
        if class_names is not None:
            if present.dtype.kind not in "iu" or present[0] < 0 or present[-1] >= len(class_names):
                raise HeadlabError(
                    f"Labels must be positions in the {len(class_names)} class names."
                )
            present = np.asarray(class_names)[present]
        self.table = Table.of(unit, norms)
        self.labels: np.ndarray = numbered  # int [n]: positions in `class_names`
        self.class_names = [str(name) for name in present.tolist()]
        self.ids = [str(name) for name in (range(rows) if ids is None else ids)]
        if groups is not None:
            distinct, places = _number(groups, "groups")
            groups = distinct[places]
            if groups.dtype.kind not in "iu":
                groups = group_numbers(groups.astype(str).tolist(), self.ids)
        self.groups: np.ndarray | None = None if groups is None else groups.astype(np.int64)
        for other in (base, validation):
            if other is not None and as_features(other).dim != self.dim:
                raise HeadlabError(
                    f"The base or validation features have {other.dim} dimensions, "
                    f"and these {self.dim}."
                )
        self.base, self.validation = base, validation

    @classmethod
    def from_store(cls, store: Store, split: str, allow_seen: bool = False) -> "Features":
        """Features that read their numbers from `store` when they are first used."""
        features = cls.__new__(cls)
        features.store, features.split, features.allow_seen = store, split, allow_seen
        features.labels, features.class_names, features.groups = store.labels(split)
        seen = sorted(set(features.class_names) & set(store.provenance.trained_classes))
        if seen and split != "train" and not allow_seen:
            raise HeadlabError(
                f"The backbone of {store.name} was trained or validated on {len(seen)} of the "
                f"classes in its {split} split ({listing(seen)}), so they are not novel. To score "
                "them all the same, pass --allow-seen, or allow_seen=True."
            )
        features.table = Table(
            (store.views, store.size(split), store.dim),
            partial(store.embeddings, split),
            partial(store.norms, split),
        )
        return features

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return (
            f"<Features: {len(self):,} x {self.dim} in {len(self.class_names)} classes, "
            f"{self.views} augmented views, from {self.name}>"
        )

    @property
    def name(self) -> str:
        return f"the {self.split} split of {self.store.name}" if self.store else "the given array"

    @property
    def embeddings(self) -> np.ndarray:
        """float32 [n, d], of unit length."""
        return self.table.embeddings

    @cached_property
    def ids(self) -> Sequence[str]:
        assert self.store and self.split
        return self.store.items(self.split).ids

    @property
    def dim(self) -> int:
        return self.table.dim

    @property
    def views(self) -> int:
        """How many augmented views there are."""
        return self.table.views

    def augmented(self, views: int | None = None) -> np.ndarray:
        """The first `views` augmented views, by default all: float32 [views, n, d]."""
        return self.table.augmented(views)

    @property
    def norms(self) -> np.ndarray:
        """Lengths before normalising, [view, n], with the clean view first."""
        return self.table.norms

    @cached_property
    def base(self) -> "Features | None":
        return self._other_split("train")

    @cached_property
    def validation(self) -> "Features | None":
        return self._other_split("val")

    @property
    def backbone_fingerprint(self) -> str | None:
        return self.store.provenance.backbone_fingerprint if self.store else None

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the numbers, labels and ids."""
        if self.store:
            return fingerprint(self.store.fingerprint, self.split)
        items = Items(self.ids, self.labels, self.class_names, self.groups)
        return fingerprint(self.embeddings, self.augmented(), self.norms, items.fingerprint())

    def copy(self) -> "Features":
        """The same features, with numbers and labels that can be changed without harm to these."""
        twin = copy.copy(self)
        twin.table, twin.labels = self.table.copy(), self.labels.copy()
        return twin

    def _other_split(self, split: str) -> "Features | None":
        if split == self.split:
            return self
        if self.store is None or split not in self.store.splits:
            return None
        return Features.from_store(self.store, split, self.allow_seen)


def as_features(given: Any) -> Features:
    if not isinstance(given, Features):
        raise HeadlabError(
            f"Expected Features, but got {type(given).__name__}. "
            "Use headlab.load(store) or headlab.Features(array, labels)."
        )
    return given


def _number(values: Any, what: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and each value's position among them."""
    array = np.asarray(values)
    missing = [row for row, value in enumerate(array.tolist()) if value is None or value != value]
    if missing:
        raise HeadlabError(f"The {what} of these rows are missing: {listing(missing)}.")
    return np.unique(array.astype(str) if array.dtype == object else array, return_inverse=True)


def load(
    store: str | os.PathLike[str] | Store, split: str = "test", *, allow_seen: bool = False
) -> Features:
    """Read one split of the store at a path or URL. Its other views and splits follow on demand."""
    features = Features.from_store(
        store if isinstance(store, Store) else Store(store), split, allow_seen
    )
    features.embeddings  # noqa: B018 - damage shows now, and not amid the work
    return features
