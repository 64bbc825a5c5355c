"""A data set as training and extraction see it: splits of labelled images, decoded on demand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from backbone.data.decoding import DECODING_RULES, Geometry, Picture
from backbone.data.parallel import decode_batches, describe_failures
from cache.errors import HeadlabError
from cache.fingerprints import fingerprint
from cache.layout import Items
from cache.spilling import gather

Colour = tuple[float, float, float]


@dataclass(eq=False)
class ImageSplit:
    """The images of one split, ordered by class name and then by id."""

    items: Items
    pictures: Sequence[Picture] = field(repr=False)  # for image files, their paths
    digests: np.ndarray  # uint64 [n], of each picture's content
    side: int | None = None  # the images' own side, if all are square and alike
    turns: np.ndarray | None = None  # int [n]: quarter turns anticlockwise, where those are classes
    _decoded: dict[Geometry, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def fingerprint(self) -> str:
        """Of the ids, classes, content and decoding rules; not of where the files lie."""
        return fingerprint(self.items.fingerprint(), self.digests, self.turns, DECODING_RULES)

    def pixels(self, geometry: Geometry, rows: slice | np.ndarray | None = None) -> np.ndarray:
        """uint8 [n, size, size, 3], which the caller must not change.

        The whole split is decoded once and kept, in a scratch file if it is large. Until then,
        `rows` decodes those rows alone and keeps nothing.
        """
        if geometry in self._decoded:
            return self._decoded[geometry][slice(None) if rows is None else rows]
        chosen = np.arange(len(self))[slice(None) if rows is None else rows]
        shape = (len(chosen), geometry.size, geometry.size, 3)
        pixels = gather(self._decode(chosen, geometry), shape, np.uint8)
        if rows is None:
            self._decoded = {geometry: pixels}
        return pixels

    def release(self) -> None:
        """Forget the decoded pixels."""
        self._decoded = {}

    def _decode(self, rows: np.ndarray, geometry: Geometry) -> Iterator[np.ndarray]:
        """The rows' pixels in pieces. A picture that several rows show is decoded once."""
        if self.turns is None:
            yield from self._checked(rows, geometry)
            return
        _, first, source = np.unique(self.digests[rows], return_index=True, return_inverse=True)
        shape = (len(first), geometry.size, geometry.size, 3)
        upright = gather(self._checked(rows[first], geometry), shape, np.uint8)
        for start in range(0, len(rows), 1024):
            piece = upright[source[start : start + 1024]]
            turns = self.turns[rows[start : start + 1024]]
            for turn in (1, 2, 3):
                piece[turns == turn] = np.rot90(piece[turns == turn], turn, axes=(1, 2))
            yield piece

    def _checked(self, rows: np.ndarray, geometry: Geometry) -> Iterator[np.ndarray]:
        pictures, digests = [self.pictures[row] for row in rows], self.digests[rows].tolist()
        failures: dict[str, str] = {}
        for _, batch, failed in decode_batches(pictures, geometry, digests):
            failures |= {self.items.ids[rows[place]]: why for place, why in failed.items()}
            yield batch
        if failures:
            raise HeadlabError(
                "Images changed after they were checked. Leave them as they are while the command "
                f"runs, and run it again:{describe_failures(failures)}"
            )


@dataclass(frozen=True)
class ImageSet:
    """Splits that share no class, and what the data set asks of preprocessing and augmentation."""

    splits: dict[str, ImageSplit]  # some of train, val and test, in that order
    description: str = "images"
    benchmark: str | None = None
    characters: bool = False  # a flip or a rotation would change the class
    rotations_are_classes: bool = False
    size: int | None = None  # these three are the benchmark's usual ones, on a scale of 0 to 1
    mean: Colour | None = None
    deviation: Colour | None = None

    @property
    def fingerprint(self) -> str:
        return fingerprint({name: split.fingerprint for name, split in self.splits.items()})

    @property
    def side(self) -> int | None:
        """The images' own side, if all are square and alike: `Geometry(side)` resizes nothing."""
        sides = {split.side for split in self.splits.values()}
        return sides.pop() if len(sides) == 1 else None
