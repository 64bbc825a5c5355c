"""Joining several backbones' stores of the same items into one with wider features."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cache.errors import HeadlabError, listing
from cache.filling import fill, say_contents
from cache.fingerprints import fingerprint
from cache.layout import Block, Items, Provenance
from cache.pairing import require_same_images, row_ids
from cache.progress import say
from cache.spilling import gather
from cache.store import Store
from cache.writer import BlockWriter, writing

Reader = Callable[[Block], tuple[np.ndarray, np.ndarray]]


def join_stores(stores: Sequence[str], out: Path, overwrite: bool = False) -> None:
    """Put each item's unit embeddings side by side, so that all backbones weigh the same."""
    opened = [Store(location) for location in stores]
    if len(opened) < 2:
        raise HeadlabError("Give at least two stores to join.")
    if str(Path(out).resolve()) in (store.location for store in opened):
        raise HeadlabError(f"{out} is one of the stores to join. Give another --out.")
    shared = [name for name in opened[0].splits if all(name in store.splits for store in opened)]
    if not shared:
        raise HeadlabError(f"The stores {listing(stores)} have no split in common.")
    if left := sorted({name for store in opened for name in store.splits} - set(shared)):
        say(f"Leaving out {listing(left)}, which not every store has.")
    splits, orders = {}, {}
    for name in shared:
        items = [store.items(name) for store in opened]
        orders[name] = [
            _order(each, items[0], store, name) for each, store in zip(items, opened, strict=True)
        ]
        if all(each.ids == row_ids(name, len(each)) for each in items):
            for other in opened[1:]:
                require_same_images(opened[0], other, name, items[0].labels)
        splits[name] = replace(items[0], groups=_groups(items, orders[name], name))
    views, dim = min(store.views for store in opened), sum(store.dim for store in opened)
    with writing(
        out, splits, views=views, dim=dim, provenance=_provenance(opened), overwrite=overwrite
    ) as todo:
        for name in dict.fromkeys(block.split for block in todo):
            readers = [
                _reader(store, name, rows) for store, rows in zip(opened, orders[name], strict=True)
            ]
            blocks = [block for block in todo if block.split == name]
            fill(blocks, partial(_join_block, out, readers, views))
    say_contents(out, dim, splits)


def _join_block(out: Path, readers: Sequence[Reader], views: int, block: Block) -> None:
    units, norms = zip(*(read(block) for read in readers), strict=True)
    unit = np.concatenate([each[:views] for each in units], axis=-1)
    unit *= np.float32(len(readers) ** -0.5)
    length = np.hypot.reduce([each[:views] for each in norms])
    BlockWriter(out).write_normalised(block, unit, length)


def _order(items: Items, wanted: Items, store: Store, split: str) -> np.ndarray:
    """The row among `items`, which are those of `store`, of each wanted item."""
    row_of = {item: row for row, item in enumerate(items.ids)}
    if odd := sorted(row_of.keys() ^ wanted.ids):
        raise HeadlabError(
            f"{store.name} and the first store hold different {split} items: {listing(odd, 4)}."
        )
    rows = np.array([row_of[item] for item in wanted.ids])
    classes = np.array(items.class_names)[items.labels[rows]]
    if len(odd_rows := np.flatnonzero(classes != np.array(wanted.class_names)[wanted.labels])):
        raise HeadlabError(
            f"{store.name} and the first store give different classes to "
            f"{listing((wanted.ids[row] for row in odd_rows.tolist()), 4)}."
        )
    return rows


def _groups(items: Sequence[Items], orders: Sequence[np.ndarray], split: str) -> np.ndarray | None:
    """The groups of whichever stores have them, which must agree."""
    each = zip(items, orders, strict=True)
    found = [own.groups[rows] for own, rows in each if own.groups is not None]
    if not found:
        return None
    together = np.unique(found, axis=1).shape[1]
    if any(len(np.unique(groups)) != together for groups in found):
        raise HeadlabError(f"The stores put their {split} items in different groups.")
    return found[0]


def _reader(store: Store, split: str, rows: np.ndarray) -> Reader:
    if np.array_equal(rows, np.arange(len(rows))):
        return store.read_block
    # Zarr is slow at scattered rows, so they are picked from a copy.
    pieces = (store.read_block(block)[0].swapaxes(0, 1) for block in store.blocks(split))
    by_item = gather(pieces, (len(rows), store.views, store.dim), np.float32)
    norms = store.norms(split)
    return lambda block: (by_item[rows[block.rows]].swapaxes(0, 1), norms[:, rows[block.rows]])


def _provenance(stores: Sequence[Store]) -> Provenance:
    origins = [store.provenance for store in stores]
    return Provenance(
        backbone=" + ".join(origin.backbone for origin in origins),
        backbone_fingerprint=fingerprint([origin.backbone_fingerprint for origin in origins]),
        content_fingerprint=fingerprint([store.fingerprint for store in stores]),
        pretraining=" + ".join(dict.fromkeys(origin.pretraining for origin in origins)),
        trained_classes=sorted({name for origin in origins for name in origin.trained_classes}),
        notes={"data": origins[0].notes.get("data", "")},
    )
