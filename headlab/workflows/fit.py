"""From labelled photos to a model's folder."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from backbone.augmentation import Viewer, choose_augmentation
from backbone.data.imageset import ImageSet, ImageSplit
from backbone.data.options import DataOptions
from backbone.data.sources import open_labelled
from backbone.embedding import Embedder
from backbone.hardware import Hardware
from backbone.networks.loading import check_source, load_backbone
from backbone.networks.model import Backbone
from backbone.networks.saving import save_backbone
from backbone.options import RunOptions
from cache.errors import HeadlabError, listing
from cache.options import options_of
from cache.tables import write_csv
from headlab.contract.head import Head, LinearHead
from headlab.contract.spec import as_heads
from headlab.episodes.features import load
from headlab.models.fitting import require_inductive
from headlab.models.folder import Description, fitting_into, part_name, require_built_in, save_model
from headlab.models.learning import learn
from headlab.models.review import Doubt, doubts, summary
from headlab.workflows.options import DEFAULT_BACKBONE, FitOptions
from headlab.workflows.reusing import SPLIT, store_photos

VIEWS = 5  # for heads that need some


def fit(
    data: str | os.PathLike[str], out: str | os.PathLike[str], options: FitOptions | None = None
) -> str:
    """Write the model `out`, or bring it up to date. Returns the report."""
    folder, options = Path(out), options or FitOptions()
    heads = _usable_heads(options.head)
    hardware = Hardware.alone(RunOptions(device=options.device, precision=options.precision))
    if options.backbone:
        check_source(options.backbone)
    photos = _open_photos(data, options)
    names = photos.items.class_names
    with fitting_into(folder, options.overwrite) as previous:
        gone = _classes_lost(folder, previous, names, options.overwrite)
        backbone, network = _kept_backbone(folder, previous, heads, options)
        described = ImageSet({SPLIT: photos}, characters=options.characters)
        augmentation = choose_augmentation(None, described, backbone.preprocessing)
        embedder = Embedder(backbone, hardware, Viewer(backbone.preprocessing, augmentation))
        views = max((head.views_used(VIEWS) for head in heads if head.needs_views), default=0)
        store, fresh = store_photos(photos, folder, backbone, embedder, views)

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
        written = {"network": network.name, "photos": store.name, "review": review.name}
        save_model(learned.model, folder, backbone.fingerprint, **written)
    lines = [
        f"Fitted {folder} to {len(photos):,} photos in {len(names):,} classes, {fresh:,} of them "
        f"newly embedded by {backbone.name}.",
        *summary(features, learned, found),
    ]
    if found:
        lines.append(f"All doubtful photos are listed in {review}.")
    if gone:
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


def _open_photos(data: str | os.PathLike[str], options: FitOptions) -> ImageSplit:
    shared = options_of(DataOptions).keys() & options_of(FitOptions).keys()
    photos = open_labelled(data, DataOptions(**{name: getattr(options, name) for name in shared}))
    first, *others = photos.items.class_names
    if not others:
        raise HeadlabError(f"A classifier needs 2 classes or more, but {data} has only {first!r}.")
    return photos


def _classes_lost(
    folder: Path, previous: Description | None, names: Sequence[str], overwrite: bool
) -> list[str]:
    """Losing most of them suggests another model's folder, or a hope that fit adds to a model."""
    before = previous.class_names if previous else []
    gone = sorted(set(before) - set(names))
    if 2 * len(gone) > len(before) and not overwrite:
        raise HeadlabError(
            f"The model {folder} would lose {len(gone):,} of its {len(before):,} classes "
            f"({listing(gone, 4)}), as it keeps only what this fit is given. Give all the photos, "
            "another --out, or --overwrite to replace it."
        )
    return gone


def _kept_backbone(
    folder: Path, previous: Description | None, heads: Sequence[Head], options: FitOptions
) -> tuple[Backbone, Path]:
    """The backbone that was asked for or else the model's own, and its copy in the folder."""
    own = folder / previous.parts.network if previous and not options.backbone else None
    try:
        backbone = load_backbone(own or options.backbone or DEFAULT_BACKBONE, options.image_size)
    except HeadlabError as error:
        if own:
            raise HeadlabError(f"{error} Give the model's backbone anew as --backbone.") from None
        raise
    identity = backbone.fingerprint
    for head in heads:
        if head.origin and head.origin.backbone_fingerprint not in (None, identity):
            raise HeadlabError(
                f"{head.label} was trained on another backbone than {backbone.name}. "
                "Give that one as --backbone."
            )
    network = folder / part_name("network", identity, backbone.name, asdict(backbone.history))
    if network != own:
        save_backbone(backbone, network)
    return backbone, network
