"""Embedding a whole data set into a store, a block at a time."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from backbone.augmentation import AUGMENTATION_RULES, DRAWS, Viewer, choose_augmentation
from backbone.data.decoding import DECODING_RULES
from backbone.data.imageset import ImageSet
from backbone.embedding import Embedder
from backbone.hardware import Hardware
from backbone.networks.model import Backbone
from backbone.networks.seen import picking_classes, seen_classes
from backbone.options import RunOptions
from cache.errors import HeadlabError, listing
from cache.fingerprints import fingerprint
from cache.layout import SPLITS, Block, Provenance
from cache.progress import progress, say
from cache.writer import BlockWriter, writing

COMPILING_PAYS_FROM = 3_000_000  # images through the network


def extract_store(
    data: ImageSet, backbone: Backbone, out: Path, views: int, run: RunOptions
) -> None:
    """Fill or resume the store `out` with each image's clean view and `views` augmented ones."""
    hardware = Hardware.shared(run)
    processes, viewer = hardware.processes, viewer_for(data, backbone, views, run)
    settings = _settings(viewer, views, run.seed, hardware)
    provenance = _provenance(data, backbone, settings)
    made_from = provenance.backbone_fingerprint, data.fingerprint, settings
    processes.require_alike(fingerprint(made_from))
    opening = writing(
        out,
        {name: split.items for name, split in data.splits.items()},
        views=views + 1,
        dim=backbone.dim,
        provenance=provenance,
        extras=_extras(data, backbone),
        overwrite=run.overwrite,
    )
    with ExitStack() as held, ThreadPoolExecutor(1) as pool:
        blocks = processes.by_leader(lambda: held.enter_context(opening))[processes.share]
        # Each block is decoded while the network is made ready, or embeds the block before it.
        jobs = (pool.submit(data.splits[b.split].pixels, viewer.source, b.rows) for b in blocks)
        coming: Any = next(jobs, None)
        if total := (views + 1) * sum(block.stop - block.start for block in blocks):
            compiled = hardware.compiles(total >= COMPILING_PAYS_FROM)
            embedder, writer = Embedder(backbone, hardware, viewer, compiled), BlockWriter(out)
            with progress(what="Embedding", unit="images", total=total) as bar:
                for block in blocks:
                    pixels, coming = coming.result(), next(jobs, None)
                    raw = np.empty((views + 1, len(pixels), backbone.dim), np.float32)
                    for view in range(views + 1):
                        draws = _draws(run.seed, block, view)
                        raw[view] = embedder.embed_pixels(pixels, draws, bar.update)
                    writer.write(block, raw)
        processes.wait_for_all()
    processes.wait_for_all()


def viewer_for(data: ImageSet, backbone: Backbone, views: int, run: RunOptions) -> Viewer:
    augmentation = choose_augmentation(run.augmentation, data, backbone.preprocessing)
    if views and augmentation == "none":
        raise HeadlabError("Without augmentation all views would be alike. Add --views 0.")
    return Viewer(backbone.preprocessing, augmentation, data.side)


def _draws(seed: int, block: Block, view: int) -> np.ndarray | None:
    """Keyed on the block, so that a view is the same whichever run or process makes it."""
    if view == 0:
        return None
    random = np.random.default_rng([SPLITS.index(block.split), block.number, view, seed])
    return random.random((block.stop - block.start, DRAWS), np.float32)


def _settings(viewer: Viewer, views: int, seed: int, hardware: Hardware) -> dict[str, Any]:
    settings = {
        "image_size": viewer.size,
        "precision": hardware.precision,
        "decoding": DECODING_RULES,
    }
    varying = {"augmentation": viewer.augmentation, "view_rules": AUGMENTATION_RULES, "seed": seed}
    return settings | varying if views else settings


def _not_novel(data: ImageSet, backbone: Backbone) -> list[str]:
    """The validation and test classes that stage two must refuse, by their names in `data`."""
    found = []
    for split in (name for name in data.splits if name != "train"):
        if seen := seen_classes(backbone.history, data, split):
            named = set(seen) <= set(backbone.history.trained_classes)
            say(
                f"The backbone {'was' if named else 'may have been'} trained on {len(seen)} "
                f"classes of the {split} split ({listing(seen)})"
                f"{'' if named else ', since it saw their images under other names or numbers'}. "
                "Scoring that split will need --allow-seen."
            )
            found += seen
        if seen := picking_classes(backbone.history, data, split):
            say(
                f"The backbone's checkpoint was picked on {len(seen)} classes of the {split} split "
                f"({listing(seen)}). Scoring that split will need --allow-seen."
            )
            found += seen
    return found


def _provenance(data: ImageSet, backbone: Backbone, settings: dict[str, Any]) -> Provenance:
    history = backbone.history
    notes: dict[str, Any] = {"data": data.description}
    if history.training:
        notes |= {
            "training": history.training,
            "plan": history.plan,
            "training_curve": history.curve,
        }
    return Provenance(
        backbone=backbone.name,
        backbone_fingerprint=backbone.fingerprint,
        content_fingerprint=data.fingerprint,
        settings=settings,
        pretraining=history.pretraining,
        trained_classes=list(
            dict.fromkeys([*history.trained_classes, *_not_novel(data, backbone)])
        ),
        notes=notes,
    )


def _extras(data: ImageSet, backbone: Backbone) -> dict[str, np.ndarray]:
    extras = {name: tensor.numpy() for name, tensor in backbone.extras.items()}
    base = data.splits.get("train")
    if base is None or list(base.items.class_names) != backbone.history.base_classes:
        extras.pop("shot_free_identities", None)  # their rows would stand for other classes
    return extras
