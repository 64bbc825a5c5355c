"""From labelled photos to a model's folder, embedding only the photos that are new to it."""

import os
import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from backbone.augmentation import AUGMENTATION_RULES, DRAWS, Viewer, choose_augmentation
from backbone.data.decoding import DECODING_RULES
from backbone.data.imageset import ImageSet, ImageSplit
from backbone.data.options import DataOptions
from backbone.data.sources import open_labelled
from backbone.embedding import Embedder
from backbone.hardware import Hardware
from backbone.networks.loading import load_backbone
from backbone.networks.model import Backbone
from backbone.networks.saving import save_backbone
from backbone.options import RunOptions
from cache.errors import HeadlabError, listing
from cache.layout import Provenance, normalise
from cache.options import options_of
from cache.progress import progress
from cache.store import Store
from cache.tables import write_csv
from cache.writer import BlockWriter, writing
from headlab.contract.head import Head, LinearHead
from headlab.contract.spec import as_heads
from headlab.episodes.features import load
from headlab.models.fitting import require_inductive
from headlab.models.folder import fitting_into, part_name, parts_in, require_built_in, save_model
from headlab.models.learning import learn
from headlab.models.review import Doubt, doubts, summary
from headlab.workflows.options import DEFAULT_BACKBONE, FitOptions

SPLIT = "test"  # the user's classes are the novel ones
VIEWS = 5  # for heads that need some
PHOTOS_AT_ONCE = 256

Embedded = dict[int, tuple[np.ndarray, np.ndarray]]  # by digest: unit [view, d] and norms [view]


def fit(
    data: str | os.PathLike[str], out: str | os.PathLike[str], options: FitOptions | None = None
) -> str:
    """Write the model `out`, or bring it up to date. Returns the report."""
    folder, options = Path(out), options or FitOptions()
    heads = _usable_heads(options.head)
    hardware = Hardware.alone(RunOptions(device=options.device, precision=options.precision))
    shared = options_of(DataOptions).keys() & options_of(FitOptions).keys()
    photos = open_labelled(data, DataOptions(**{name: getattr(options, name) for name in shared}))
    names = photos.items.class_names
    if len(names) < 2:
        raise HeadlabError(
            f"A classifier needs 2 classes or more, but {data} has only {names[0]!r}."
        )
    with fitting_into(folder) as previous:
        if previous and set(names).isdisjoint(previous.class_names) and not options.overwrite:
            raise HeadlabError(
                f"{folder} is a model of other classes ({listing(previous.class_names, 4)}). "
                "Give another --out, or --overwrite to replace it."
            )
        own = previous and folder / previous.parts["network"]
        backbone = load_backbone(options.backbone or own or DEFAULT_BACKBONE, options.image_size)
        identity = backbone.fingerprint
        for head in heads:
            if head.origin and head.origin.backbone_fingerprint not in (None, identity):
                raise HeadlabError(
                    f"{head.label} was trained on another backbone than {backbone.name}. "
                    "Give that one as --backbone."
                )
        network = folder / part_name("network", identity, backbone.name, asdict(backbone.history))
        if options.backbone or network != own:
            save_backbone(backbone, network)

        described = ImageSet({SPLIT: photos}, characters=options.characters)
        augmentation = choose_augmentation(None, described, backbone.preprocessing)
        embedder = Embedder(backbone, hardware, Viewer(backbone.preprocessing, augmentation))
        views = max((head.views_used(VIEWS) for head in heads if head.needs_views), default=0)
        store, fresh = _store(photos, folder, backbone, embedder, views)

        features = load(store, SPLIT, allow_seen=True)
        learned = learn(
            features,
            heads,
            copy_distance=options.copy_distance,
            unknown_rate=options.unknown_rate,
            device=options.device,
        )
        found = doubts(features, learned)
        review = folder / part_name("review", found)
        write_csv(review, Doubt._fields, found)
        save_model(learned.model, folder, identity, [network.name, store.name, review.name])
    lines = [
        f"Fitted {folder} to {len(photos):,} photos in {len(names):,} classes, {fresh:,} of them "
        f"newly embedded by {backbone.name}.",
        *summary(features, learned, found),
    ]
    if found:
        lines.append(f"All doubtful photos are listed in {review}.")
    if previous and (gone := sorted(set(previous.class_names) - set(names))):
        lines.append(f"These classes are no longer in the model: {listing(gone)}.")
    return "\n".join(lines)


def _usable_heads(spec: str | None) -> list[Head]:
    heads = as_heads(spec) if spec else []
    for head in heads:
        require_inductive(head)
        if head.origin is None and (head.needs_base or head.needs_validation):
            raise HeadlabError(
                f"{head.label} learns from other classes, and fit has only yours. Choose another "
                "head, or give the folder that meta-train wrote with this backbone."
            )
        if not isinstance(head, LinearHead):
            require_built_in(head.label)
    return heads


def _store(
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
    path, known = folder / part_name("photos", asdict(provenance)), _kept(folder, provenance)
    digests, fresh = photos.digests.tolist(), 0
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


def _kept(folder: Path, wanted: Provenance) -> Embedded:
    """All sound embeddings that earlier fits, finished or not, made in the same way."""
    known: Embedded = {}
    for path in parts_in(folder, "photos"):
        try:
            store = Store(path, unfinished=True)
            digests = store.extras()["digests"].tolist()
        except HeadlabError:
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
