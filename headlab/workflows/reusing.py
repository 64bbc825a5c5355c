"""The store of a model's photos. Content that an earlier fit embedded is not embedded again."""

import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from backbone.augmentation import AUGMENTATION_RULES, DRAWS
from backbone.data.decoding import DECODING_RULES
from backbone.data.imageset import ImageSplit
from backbone.embedding import Embedder
from backbone.networks.model import Backbone
from cache.errors import HeadlabError
from cache.layout import Provenance, normalise
from cache.progress import progress
from cache.store import Store
from cache.writer import BlockWriter, writing
from headlab.models.folder import part_name, parts_in

SPLIT = "test"  # the user's classes are the novel ones
PHOTOS_AT_ONCE = 256

Embedded = dict[int, tuple[np.ndarray, np.ndarray]]  # by digest: unit [view, d] and norms [view]


def store_photos(
    photos: ImageSplit, folder: Path, backbone: Backbone, embedder: Embedder, views: int
) -> tuple[Path, int]:
    """The store of these photos, and how many of them had to be embedded."""
    settings = {"precision": embedder.hardware.precision, "decoding": DECODING_RULES}
    if views:
        settings["views"] = f"{views} {embedder.viewer.augmentation}; {AUGMENTATION_RULES}"
    provenance = Provenance(
        backbone.name,
        backbone.fingerprint,
        photos.fingerprint,
        settings,
        backbone.history.pretraining,
        backbone.history.trained_classes,
    )
    path = folder / part_name("photos", asdict(provenance))
    known, digests, fresh = _kept(path, provenance), photos.digests.tolist(), 0
    with (
        writing(
            path,
            {SPLIT: photos.items},
            views=views + 1,
            dim=backbone.dim,
            provenance=provenance,
            extras={"digests": photos.digests},
        ) as blocks,
        progress(what="Embedding", unit="photos", total=len(set(digests) - set(known))) as bar,
    ):
        for block in blocks:
            rows = range(block.start, block.stop)
            new = list({digests[row]: row for row in rows if digests[row] not in known}.values())
            for start in range(0, len(new), PHOTOS_AT_ONCE):
                some = np.array(new[start : start + PHOTOS_AT_ONCE])
                known |= _embed(photos, some, embedder, views)
                bar.update(len(some))
            fresh += len(new)
            unit, norms = zip(*(known[digests[row]] for row in rows), strict=True)
            BlockWriter(path).write_normalised(block, np.stack(unit, 1), np.stack(norms, 1))
    return path, fresh


def _embed(photos: ImageSplit, rows: np.ndarray, embedder: Embedder, views: int) -> Embedded:
    pixels, digests = photos.pixels(embedder.viewer.source, rows), photos.digests[rows].tolist()
    # Keyed on its content, a photo's views do not depend on which other photos there are.
    draws = [np.random.default_rng(key).random((views, DRAWS), np.float32) for key in digests]
    raw = [embedder.embed_pixels(pixels, drawn) for drawn in (None, *np.stack(draws, 1))]
    unit, norms = normalise(np.stack(raw), "The backbone's output")
    return {key: (unit[:, at], norms[:, at]) for at, key in enumerate(digests)}


def _kept(target: Path, wanted: Provenance) -> Embedded:
    """All sound embeddings that earlier fits, finished or not, made in the same way.

    A `target` that is damaged past resuming is cleared.
    """
    known: Embedded = {}
    for path in parts_in(target.parent, "photos"):
        try:
            store = Store(path, unfinished=True)
            digests = store.extras()["digests"].tolist()
        except HeadlabError:
            if path == target:
                shutil.rmtree(path)
            continue
        if replace(store.provenance, content_fingerprint=wanted.content_fingerprint) != wanted:
            continue
        for block in store.blocks(SPLIT):
            with suppress(HeadlabError):
                unit, norms = store.read_block(block)
                rows = enumerate(digests[block.rows])
                known |= {key: (unit[:, at], norms[:, at]) for at, key in rows}
    return known
