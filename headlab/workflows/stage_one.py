"""`train` and `extract`, which hand stage one the validation and the heads of stage two."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from backbone.data.imageset import ImageSet
from backbone.data.options import DataOptions
from backbone.data.sources import open_data
from backbone.extraction import extract_store, viewer_for
from backbone.hardware import Hardware
from backbone.networks.loading import Source, is_architecture, load_backbone
from backbone.networks.model import Backbone
from backbone.options import ExtractOptions, RunOptions, TrainOptions
from backbone.recipes.base import HeadMaker
from backbone.training.preparing import check_request
from cache.errors import HeadlabError
from cache.progress import say
from cache.store import Store
from cache.writer import check_destination

if TYPE_CHECKING:
    from backbone.training.job import Training

Place = str | os.PathLike[str]
Head = nn.Module | Callable[[int], nn.Module]
SOURCE, RUN, TRAINING, EXTRACTION = DataOptions(), RunOptions(), TrainOptions(), ExtractOptions()


def train(
    data: Place | ImageSet,
    backbone: Source,
    out: Place,
    source: DataOptions = SOURCE,
    run: RunOptions = RUN,
    training: TrainOptions = TRAINING,
    head: Head | None = None,
) -> Backbone:
    """Train an architecture, or go on from any other backbone, and save the best network in `out`.

    `head` is what the episodic recipe trains through: a module, or a function that makes one from
    the embedding's width.
    """
    Hardware.shared(run)  # a missing GPU shows before the images are read
    check_request(backbone, training)
    return _run(_job(_opened(data, source), backbone, run, training, head), Path(out))


def extract(
    data: Place | ImageSet,
    backbone: Source,
    out: Place,
    source: DataOptions = SOURCE,
    run: RunOptions = RUN,
    training: TrainOptions = TRAINING,
    extraction: ExtractOptions = EXTRACTION,
) -> Store:
    """Embed the images into the store `out`. An architecture is first trained, beside the store."""
    processes, store = Hardware.shared(run).processes, Path(out)
    existing = processes.by_leader(lambda: check_destination(store))
    check_request(backbone, training if is_architecture(backbone) else TRAINING)
    if training != TRAINING and not is_architecture(backbone):
        raise HeadlabError(
            "extract only embeds with a trained backbone, and takes no training options then. "
            "To train it further, run `train` first."
        )
    images = _opened(data, source)
    if is_architecture(backbone):
        job = _job(images, backbone, run, training)
        viewer_for(images, job.start, extraction.views, run)  # refuses before training, not after
        made_by = existing and existing["provenance"]["notes"].get("training")
        if existing and made_by != job.fingerprint and not run.overwrite:
            raise HeadlabError(
                f"The store {store} was made with another network: the architecture, the training "
                "options or the images differ. Give another --out, or --overwrite to replace it."
            )
        trained = _run(job, network_beside(store))
    else:
        trained = load_backbone(backbone, run.image_size, data=images)
    extract_store(images, trained, store, extraction.views, run)
    say(f"{store}: {images.description}, {trained.dim} dimensions.")
    return Store(store)


def network_beside(store: Path) -> Path:
    """cifar.zarr has its network in cifar.network."""
    store = store if store.name else store.resolve()
    return store.with_name(f"{store.name.removesuffix('.zarr')}.network")


def _opened(data: Place | ImageSet, source: DataOptions) -> ImageSet:
    return data if isinstance(data, ImageSet) else open_data(data, source)


def _job(
    data: ImageSet,
    backbone: Source,
    run: RunOptions,
    training: TrainOptions,
    head: Head | None = None,
) -> "Training":
    from backbone.training.job import Training  # it loads Numba, which embedding does without

    return Training(data, backbone, run, training, _head_maker(training, head))


def _run(job: "Training", out: Path) -> Backbone:
    from headlab.workflows.validation import FewShotValidation

    split = job.data.splits.get("val")
    validation = FewShotValidation(split.items) if split else None
    if validation and validation.possible():
        return job.run(out, validation)
    say("There are no validation episodes, so the last network is the one kept.")
    return job.run(out)


def _head_maker(training: TrainOptions, head: Head | None) -> HeadMaker | None:
    """None stands for ProtoNet, which the recipe has itself."""
    if head is not None:
        if training.recipe != "episodic":
            raise HeadlabError(
                f"Only the episodic recipe trains through a head, not {training.recipe}."
            )
        return lambda dim, _: copy.deepcopy(head) if isinstance(head, nn.Module) else head(dim)
    if training.train_head == "feat":
        from headlab.heads.feat import FeatNetwork

        return lambda dim, ways: FeatNetwork(dim, ways=ways)
    return None
