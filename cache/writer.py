"""Writing a store block by block, so that it can be resumed, shared out and repaired."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from cache.description import ROOT_FILE, describe, read_description
from cache.errors import HeadlabError, listing
from cache.files import owning, visible_entries, write_json
from cache.fingerprints import fingerprint
from cache.layout import BLOCK_ITEMS, FORMAT, SPLITS, Block, Items, Provenance, checksum, normalise
from cache.progress import say
from cache.store import Store


class BlockWriter:
    """Fills the blocks of a store that `writing` holds open, from this process or another."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def write(self, block: Block, raw: np.ndarray) -> None:
        """Normalise and save `raw` [view, rows of the block, d]."""
        unit, norms = normalise(raw, f"The {block.split} split", block.start)
        self.write_normalised(block, unit, norms)

    def write_normalised(self, block: Block, unit: np.ndarray, norms: np.ndarray) -> None:
        description = read_description(str(self.path))
        expected = (description["views"], block.stop - block.start, description["dim"])
        if unit.shape != expected:
            raise HeadlabError(f"Expected embeddings of shape {expected}, but got {unit.shape}.")
        rows = min(description["splits"][block.split]["items"], BLOCK_ITEMS)
        padding, folder = (0, rows - expected[1]), self.path / block.split
        for view, values in enumerate(unit):
            whole = np.pad(values, [padding, (0, 0)]) if padding[1] else values
            _write_chunk(folder / f"embeddings/c/{view}/{block.number}/0", whole, "<f4")
        _write_chunk(folder / f"norms/c/0/{block.number}", np.pad(norms, [(0, 0), padding]), "<f4")
        sums = [[checksum(one), checksum(other)] for one, other in zip(unit, norms, strict=True)]
        _write_chunk(folder / f"checksums/c/{block.number}/0/0", sums, "<u8")  # marks completion


def _write_chunk(path: Path, values: Any, kind: str) -> None:
    """As plain bytes, which Zarr would copy and compare first. A torn one fails its checksum."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(np.ascontiguousarray(values, kind).data)


@contextmanager
def writing(
    path: str | os.PathLike[str],
    splits: Mapping[str, Items],
    *,
    views: int,
    dim: int,
    provenance: Provenance,
    extras: Mapping[str, np.ndarray] | None = None,
    overwrite: bool = False,
) -> Iterator[list[Block]]:
    """Open a store for writing, and yield the blocks that it lacks: none, if it is current.

    Fill them with a `BlockWriter`. The store is marked finished on leaving the block, if all of
    it then passes its checksums. `views` counts the clean view too.
    """
    folder = Path(path)
    if not splits or not set(splits) <= set(SPLITS) or not all(map(len, splits.values())):
        raise HeadlabError(f"A store needs items in splits named {listing(SPLITS)}.")
    ordered = {name: splits[name] for name in SPLITS if name in splits}
    arrays = {name: np.asarray(values) for name, values in (extras or {}).items()}
    wanted = describe(ordered, views, dim, provenance, arrays)
    with owning(folder, ROOT_FILE, FORMAT):
        found = read_description(str(folder)) if (folder / ROOT_FILE).exists() else None
        stale = found is not None and found.get("fingerprint") != wanted["fingerprint"]
        if found is not None and stale and not overwrite:
            raise HeadlabError(
                f"The store {folder} was made with different {listing(_changes(found, wanted))}. "
                "Give another --out, or --overwrite to replace it."
            )
        resumed = found is not None and not stale and found.get("state") != "new"
        if resumed and _is_whole(folder):
            say(f"The store {folder} is up to date.")
            yield []
            return
        _record(folder, wanted, "writing" if resumed else "new")
        _lay_out(folder, ordered, wanted, arrays, keep_blocks=resumed)
        _record(folder, wanted, "writing")
        pending = _unwritten(folder)
        if resumed:
            left = sum(block.stop - block.start for block in pending)
            say(f"Resuming {folder}: {left:,} of {sum(map(len, splits.values())):,} items to go.")
        yield pending
        Store(folder, unfinished=True).verify()
        for abandoned in folder.rglob("*.partial"):
            abandoned.unlink()
        _record(folder, wanted, "finished")


def check_destination(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Refuse, before any long work, a path that is not ours. Describe the store there, if any."""
    folder = Path(path)
    if folder.exists() and (not folder.is_dir() or visible_entries(folder)):
        if not (folder / ROOT_FILE).is_file():
            raise HeadlabError(f"{folder} is not a {FORMAT}, so it is left alone. Give a new path.")
        return read_description(str(folder))
    return None


def _record(folder: Path, description: dict[str, Any], state: str) -> None:
    attributes = description | {"state": state}
    write_json(
        folder / ROOT_FILE, {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    )


def _changes(found: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    def facts(description: dict[str, Any]) -> dict[str, Any]:
        provenance = description["provenance"]
        return provenance["settings"] | {
            "weights or preprocessing": provenance["backbone_fingerprint"],
            "images or source features": provenance["content_fingerprint"],
            "items or classes": description["splits"],
            "views": description["views"],
        }

    before, now = facts(found), facts(wanted)
    changed = [key for key in now if fingerprint(before.get(key)) != fingerprint(now[key])]
    return changed or ["settings"]


def _is_whole(folder: Path) -> bool:
    try:
        Store(folder).verify()
    except HeadlabError:
        return False
    return True


def _unwritten(folder: Path) -> list[Block]:
    store = Store(folder, unfinished=True)
    pending = []
    for block in (block for split in store.splits for block in store.blocks(split)):
        try:
            store.read_block(block)
        except HeadlabError:
            pending.append(block)
    return pending


def _lay_out(
    folder: Path,
    splits: Mapping[str, Items],
    description: dict[str, Any],
    extras: Mapping[str, np.ndarray],
    keep_blocks: bool,
) -> None:
    """Write all but the blocks. Doing so again on a resumed store repairs any damage to it."""
    for name in ("extras",) if keep_blocks else (*SPLITS, "extras"):
        if (folder / name).exists():
            shutil.rmtree(folder / name)
    views, dim = description["views"], description["dim"]
    for name, items in splits.items():
        (folder / name / ROOT_FILE).unlink(missing_ok=True)
        group = zarr.open_group(folder / name, mode="a")
        count = len(items)
        rows, blocks = min(count, BLOCK_ITEMS), -(-count // BLOCK_ITEMS)
        for array, shape, chunks, kind, axes in (
            ("embeddings", (views, count, dim), (1, rows, dim), "f4", ("view", "item", "dim")),
            ("norms", (views, count), (views, rows), "f4", ("view", "item")),
            ("checksums", (blocks, views, 2), (1, views, 2), "u8", ("block", "view", "array")),
        ):
            (folder / name / array / ROOT_FILE).unlink(missing_ok=True)
            group.create_array(
                array,
                shape=shape,
                chunks=chunks,
                dtype=kind,
                dimension_names=axes,
                compressors=None,
            )
        plain: Any = {
            "chunks": (count,),
            "compressors": None,
            "config": {"write_empty_chunks": True},
        }
        text = np.dtypes.StringDType()
        for array, values, stored_as, axis, settings in (
            ("labels", items.labels, np.int64, "item", plain),
            ("groups", items.groups, np.int64, "item", plain),
            ("ids", items.ids, text, "item", {}),
            ("class_names", items.class_names, text, "class", {}),
        ):
            if values is not None:
                data = np.asarray(values, stored_as)
                group.create_array(
                    array, data=data, dimension_names=(axis,), overwrite=True, **settings
                )
    for name, values in extras.items():
        labels = [f"{name}_{axis}" for axis in range(values.ndim)]
        zarr.open_group(folder / "extras").create_array(name, data=values, dimension_names=labels)
