"""Reading a store. Every number is checked against its checksum on the way in."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from cache.description import ROOT_FILE, labels_checksum, read_description, store_fingerprint
from cache.errors import HeadlabError, listing
from cache.fingerprints import fingerprint
from cache.layout import (
    BLOCK_ITEMS,
    Block,
    Items,
    Provenance,
    blocks_of,
    checksum,
)
from cache.location import Location

EMBEDDINGS, NORMS = 0, 1  # the last axis of a split's checksums
READERS = 4


class Store:
    """A finished store, at a path or at any URL that Zarr can read. Opening reads no features."""

    def __init__(self, location: str | os.PathLike[str], *, unfinished: bool = False) -> None:
        self.name = os.fspath(location)
        self._files = Location(self.name)
        self.location = str(self._files.source)
        self.description = read_description(self.name)
        with self._reading("its description"):
            if self.description["fingerprint"] != store_fingerprint(self.description):
                raise ValueError("it does not match its fingerprint")
            self.provenance = Provenance(**self.description["provenance"])
        if self.description.get("state") != "finished" and not unfinished:
            raise HeadlabError(
                f"The store {self.name} is unfinished. To resume, run the command that began it."
            )
        self.fingerprint: str = self.description["fingerprint"]
        self.views: int = self.description["views"]  # the clean view included
        self.dim: int = self.description["dim"]
        self.splits: list[str] = list(self.description["splits"])

    def __repr__(self) -> str:
        return f"Store({self.name!r})"

    def size(self, split: str) -> int:
        if split not in self.splits:
            raise HeadlabError(
                f"The store {self.name} has no split {split!r}, only {listing(self.splits)}."
            )
        return self.description["splits"][split]["items"]

    def blocks(self, split: str) -> list[Block]:
        return blocks_of(split, self.size(split))

    def items(self, split: str) -> Items:
        self.size(split)
        recorded = self.description["splits"][split]
        with self._reading(f"the labels and ids of {split}"):
            items = Items(
                ids=self._files.array(f"{split}/ids")[:].tolist(),
                labels=self._files.array(f"{split}/labels")[:],
                class_names=self._files.array(f"{split}/class_names")[:].tolist(),
                groups=self._files.array(f"{split}/groups")[:] if recorded["grouped"] else None,
            )
            if items.fingerprint() != recorded["fingerprint"]:
                raise ValueError("they do not match their checksum")
        return items

    def labels(self, split: str) -> tuple[np.ndarray, list[str], np.ndarray | None]:
        """The labels, class names and groups of `items`, in a fraction of its time."""
        size, classes = self.size(split), self.description.get("classes")
        if classes is None:  # the attribute is optional
            items = self.items(split)
            return items.labels, list(items.class_names), items.groups
        with self._reading(f"the labels of {split}"):
            labels, groups = (
                self._files.read_into(np.empty(size, "<i8"), f"{split}/labels/c/0"),
                None,
            )
            if self.description["splits"][split]["grouped"]:
                groups = self._files.read_into(np.empty(size, "<i8"), f"{split}/groups/c/0")
            names = list(classes[split]["names"])
            if labels_checksum(labels, names, groups) != classes[split]["checksum"]:
                raise ValueError("they do not match their checksum")
        return labels, names, groups

    def embeddings(self, split: str, view: int = 0, out: np.ndarray | None = None) -> np.ndarray:
        """One view of a split, float32 [n, d], read in slices into `out` where that is given."""
        target = np.empty((self.size(split), self.dim), np.float32) if out is None else out

        def read(block: Block) -> None:
            rows = target[block.rows]
            room = rows if rows.flags.c_contiguous else np.empty(rows.shape, np.float32)
            rows[:] = self._block_embeddings(room, block, view, self._checksums(block))

        with self._reading(f"view {view} of {split}"), ThreadPoolExecutor(READERS) as pool:
            list(pool.map(read, self.blocks(split)))
        return target

    def norms(self, split: str) -> np.ndarray:
        """The embeddings' lengths before normalising, float32 [view, n]."""
        with self._reading(f"the norms of {split}"):
            return np.hstack(
                [self._block_norms(one, self._checksums(one)) for one in self.blocks(split)]
            )

    def extras(self) -> dict[str, np.ndarray]:
        """What the training recipe learned beside the network, by name."""
        arrays = {}
        for name, recorded in self.description["extras"].items():
            with self._reading(name):
                arrays[name] = np.asarray(self._files.array(f"extras/{name}")[...])
                if fingerprint(arrays[name]) != recorded:
                    raise ValueError("it does not match its checksum")
        return arrays

    def read_block(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The embeddings [view, rows, d] and norms [view, rows] of one block."""
        with self._reading(block.split):
            sums = self._checksums(block)
            unit = np.empty((self.views, block.stop - block.start, self.dim), np.float32)
            for view in range(self.views):
                self._block_embeddings(unit[view], block, view, sums)
            return unit, self._block_norms(block, sums)

    def verify(self) -> None:
        """Read everything, and raise at the first thing that is missing or changed."""
        self.extras()
        for split in self.splits:
            self.items(split)
            self.labels(split)
            with self._reading(f"the descriptions of {split}'s arrays"):
                for name in ("embeddings", "norms", "checksums"):
                    self._files.array(f"{split}/{name}")
            for block in self.blocks(split):
                self.read_block(block)

    def _checksums(self, block: Block) -> np.ndarray:
        key = f"{block.split}/checksums/c/{block.number}/0/0"
        try:
            return self._files.read_into(np.empty((self.views, 2), "<u8"), key)
        except FileNotFoundError:
            raise ValueError(f"rows {block.start} to {block.stop - 1} were never written") from None

    def _block_embeddings(
        self, out: np.ndarray, block: Block, view: int, sums: np.ndarray
    ) -> np.ndarray:
        key = f"{block.split}/embeddings/c/{view}/{block.number}/0"
        self._files.read_into(out, key, min(self.size(block.split), BLOCK_ITEMS))
        return _checked(out, sums[view, EMBEDDINGS], block)

    def _block_norms(self, block: Block, sums: np.ndarray) -> np.ndarray:
        chunk = np.empty((self.views, min(self.size(block.split), BLOCK_ITEMS)), "<f4")
        self._files.read_into(chunk, f"{block.split}/norms/c/0/{block.number}")
        return np.stack(
            [_checked(*pair, block) for pair in zip(chunk, sums[:, NORMS], strict=True)]
        )

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
            # A store that was replaced after opening would pass its own checksums.
            root = json.loads(self._files.read(ROOT_FILE))
            if root["attributes"]["fingerprint"] != self.description["fingerprint"]:
                raise HeadlabError(f"The store {self.name} was replaced while it was open.")
        except (HeadlabError, PermissionError, MemoryError):
            raise
        except Exception as error:
            if not (self._files.is_local or isinstance(error, FileNotFoundError | ValueError)):
                raise HeadlabError(f"Cannot fetch {what} from {self.name}: {error}.") from None
            raise HeadlabError(
                f"The store {self.name} is damaged in {what}: {error}. "
                "Run the command that made it again to repair it."
            ) from None


def _checked(chunk: np.ndarray, recorded: int, block: Block) -> np.ndarray:
    values = chunk[: block.stop - block.start]
    if checksum(values) != recorded:
        raise ValueError(f"rows {block.start} to {block.stop - 1} do not match their checksum")
    return values
