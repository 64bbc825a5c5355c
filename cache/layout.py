"""What a store holds, as the reader and the writer both see it. docs/store.md is the long form."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from cache.errors import HeadlabError, listing
from cache.fingerprints import fingerprint

FORMAT = "headlab store"
FORMAT_VERSION = 1
SPLITS = ("train", "val", "test")
BLOCK_ITEMS = 2048


@dataclass(frozen=True)
class Items:
    """The items of one split, in the order of their rows."""

    ids: Sequence[str]
    labels: np.ndarray  # int [n], positions in class_names
    class_names: Sequence[str]
    groups: np.ndarray | None = None  # int [n]; items of one group never straddle support and query

    def __len__(self) -> int:
        return len(self.labels)

    def fingerprint(self) -> str:
        groups = None if self.groups is None else np.asarray(self.groups, np.int64)
        labels = np.asarray(self.labels, np.int64)
        return fingerprint(list(self.ids), labels, list(self.class_names), groups)


@dataclass(frozen=True)
class Provenance:
    """Where the numbers came from. All but `notes` goes into the store's fingerprint."""

    backbone: str  # a name for people, such as "timm:resnet18.a1_in1k"
    backbone_fingerprint: str  # weights and preprocessing; trained heads are bound to it
    content_fingerprint: str  # the images' content, or the imported arrays'
    settings: dict[str, Any] = field(default_factory=dict)  # augmentation, seed, precision, ...
    pretraining: str = "unknown"  # the data that the weights have seen, in words
    trained_classes: list[str] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)  # "data", "training_curve", ...


@dataclass(frozen=True)
class Block:
    """The rows of one chunk, in all views: the unit of writing, resuming and checking."""

    split: str
    start: int
    stop: int

    @property
    def number(self) -> int:
        return self.start // BLOCK_ITEMS

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


def blocks_of(split: str, items: int) -> list[Block]:
    starts = range(0, items, BLOCK_ITEMS)
    return [Block(split, start, min(start + BLOCK_ITEMS, items)) for start in starts]


def checksum(values: np.ndarray) -> int:
    """Never zero, since zero marks a block that has not been written."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(values).data) or 1


def normalise(raw: np.ndarray, what: str, first_row: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Unit-length float32 rows and their former lengths, for `raw` [..., n, d].

    This is the door: the kernels behind it assume finite numbers.
    """
    norms = np.sqrt(np.einsum("...d,...d->...", raw, raw, dtype=np.float64))
    limits = np.finfo(np.float32)
    usable = ((norms >= limits.tiny) & (norms <= limits.max)).reshape(-1, raw.shape[-2]).all(0)
    if not usable.all():
        raise HeadlabError(
            f"{what} has rows that are all zero or hold NaN or infinity, counting from 0: "
            f"{listing(np.flatnonzero(~usable) + first_row)}."
        )
    unit = np.divide(raw, norms[..., None], out=np.empty(raw.shape, np.float32))
    return unit, norms.astype(np.float32)
