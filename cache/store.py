"""Reading a store. Every number is checked against its checksum on the way in."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import zarr

from cache.errors import HeadlabError, listing
from cache.files import check_format
from cache.fingerprints import fingerprint
from cache.layout import (
    BLOCK_ITEMS,
    FORMAT,
    FORMAT_VERSION,
    Block,
    Items,
    Provenance,
    blocks_of,
    checksum,
)

EMBEDDINGS, NORMS = 0, 1  # the last axis of a split's checksums
READERS = 4


def store_fingerprint(description: dict[str, Any]) -> str:
    """The digest of all that decides a store's numbers."""
    provenance = {key: value for key, value in description["provenance"].items() if key != "notes"}
    return fingerprint(
        provenance, *(description[key] for key in ("views", "dim", "splits", "extras"))
    )


def describe(
    splits: dict[str, Items],
    views: int,
    dim: int,
    provenance: Provenance,
    extras: dict[str, np.ndarray],
) -> dict[str, Any]:
    """The root attributes of a store that has not been filled yet."""
    description = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "state": "new",
        "views": views,
        "dim": dim,
        "splits": {
            name: {
                "items": len(items),
                "classes": len(items.class_names),
                "grouped": items.groups is not None,
                "fingerprint": items.fingerprint(),
            }
            for name, items in splits.items()
        },
        "extras": {name: fingerprint(values) for name, values in extras.items()},
        "provenance": asdict(provenance),
    }
    return description | {"fingerprint": store_fingerprint(description)}


def _path_or_url(location: str) -> Path | str:
    """Zarr and fsspec would read a "::" in a path's text as a chain of URLs."""
    return location if "://" in location else Path(location).resolve()


def read_description(location: str) -> dict[str, Any]:
    """The root attributes of the store at a path or URL, whether it is finished or not."""
    source = _path_or_url(location)
    if isinstance(source, Path) and not source.exists():
        raise HeadlabError(f"There is no store at {location}. Make one with `extract`.")
    try:
        attributes: Any = zarr.open_group(source, mode="r", zarr_format=3).attrs.asdict()
    except Exception as error:  # each kind of URL has errors of its own
        raise HeadlabError(f"{location} is not a readable {FORMAT} ({error}).") from None
    check_format(attributes, location, FORMAT, FORMAT_VERSION)
    return attributes


class Store:
    """A finished store, at a path or at any URL that Zarr can read. Opening reads no features."""

    def __init__(self, location: str | os.PathLike[str], *, unfinished: bool = False) -> None:
        self.name = os.fspath(location)
        self._source = _path_or_url(self.name)
        self.location, self._local = str(self._source), isinstance(self._source, Path)
        self.description = read_description(self.name)
        if self._local:
            self._files, self._root = fsspec.filesystem("file"), self.location
        else:
            self._files, self._root = fsspec.url_to_fs(self.location)
        with self._reading("its description"):
            if self.description["fingerprint"] != store_fingerprint(self.description):
                raise ValueError("it does not match its fingerprint")
            self.provenance = Provenance(**self.description["provenance"])
        if self.description["state"] != "finished" and not unfinished:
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
                ids=self._array(split, "ids")[:].tolist(),
                labels=self._array(split, "labels")[:],
                class_names=self._array(split, "class_names")[:].tolist(),
                groups=self._array(split, "groups")[:] if recorded["grouped"] else None,
            )
            if items.fingerprint() != recorded["fingerprint"]:
                raise ValueError("they do not match their checksum")
        return items

    def embeddings(self, split: str, view: int = 0, out: np.ndarray | None = None) -> np.ndarray:
        """One view of a split, float32 [n, d], read in slices into `out` where that is given."""
        target = np.empty((self.size(split), self.dim), np.float32) if out is None else out

        def read(block: Block) -> None:
            target[block.rows] = self._block_embeddings(block, view, self._checksums(block))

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
                arrays[name] = np.asarray(self._array("extras", name)[...])
                if fingerprint(arrays[name]) != recorded:
                    raise ValueError("it does not match its checksum")
        return arrays

    def read_block(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The embeddings [view, rows, d] and norms [view, rows] of one block."""
        with self._reading(block.split):
            sums = self._checksums(block)
            unit = [self._block_embeddings(block, view, sums) for view in range(self.views)]
            return np.stack(unit), self._block_norms(block, sums)

    def verify(self) -> None:
        """Read everything, and raise at the first thing that is missing or changed."""
        self.extras()
        for split in self.splits:
            self.items(split)
            with self._reading(f"the descriptions of {split}'s arrays"):
                for name in ("embeddings", "norms", "checksums"):
                    self._array(split, name)
            for block in self.blocks(split):
                self.read_block(block)

    def _checksums(self, block: Block) -> np.ndarray:
        try:
            return self._chunk(block, f"checksums/c/{block.number}/0/0", "<u8", self.views, 2)
        except FileNotFoundError:
            raise ValueError(f"rows {block.start} to {block.stop - 1} were never written") from None

    def _block_embeddings(self, block: Block, view: int, sums: np.ndarray) -> np.ndarray:
        shape = min(self.size(block.split), BLOCK_ITEMS), self.dim
        chunk = self._chunk(block, f"embeddings/c/{view}/{block.number}/0", "<f4", *shape)
        return _checked(chunk, sums[view, EMBEDDINGS], block)

    def _block_norms(self, block: Block, sums: np.ndarray) -> np.ndarray:
        shape = self.views, min(self.size(block.split), BLOCK_ITEMS)
        chunk = self._chunk(block, f"norms/c/0/{block.number}", "<f4", *shape)
        return np.stack(
            [_checked(*pair, block) for pair in zip(chunk, sums[:, NORMS], strict=True)]
        )

    def _chunk(self, block: Block, key: str, kind: str, *shape: int) -> np.ndarray:
        """Our chunks are plain bytes. Zarr would copy them twice, and take a lost one for zeros."""
        content = self._files.cat_file(f"{self._root}/{block.split}/{key}")
        return np.frombuffer(content, kind).reshape(shape)

    def _array(self, group: str, name: str) -> Any:
        return zarr.open_array(self._source, path=f"{group}/{name}", mode="r", zarr_format=3)

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
            # A store that was replaced after opening would pass its own checksums.
            root = json.loads(self._files.cat_file(f"{self._root}/zarr.json"))
            if root["attributes"]["fingerprint"] != self.description["fingerprint"]:
                raise HeadlabError(f"The store {self.name} was replaced while it was open.")
        except (HeadlabError, PermissionError, MemoryError):
            raise
        except Exception as error:
            if not (self._local or isinstance(error, FileNotFoundError | ValueError)):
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
