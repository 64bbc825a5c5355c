"""One door for every backbone: an architecture, timm:NAME, a checkpoint or a module."""

import copy
import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from backbone.data.benchmarks import BENCHMARKS, MINI, benchmark_named
from backbone.data.decoding import Geometry
from backbone.data.imageset import ImageSet
from backbone.networks.architectures import ARCHITECTURES, TIMM, Blueprint
from backbone.networks.foreign import ForeignCheckpoint
from backbone.networks.model import Backbone, History, Preprocessing
from backbone.networks.saving import MARKER, WEIGHTS, read_backbone
from cache.errors import HeadlabError, listing
from cache.progress import say
from cache.tensors import load_every_tensor

Source = str | os.PathLike[str] | nn.Module | Backbone

IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SMALLEST_SIZE = 16  # our networks halve their input four times
FEAT_CROP = 84 / 92


def is_architecture(source: Source) -> bool:
    return isinstance(source, str) and source in ARCHITECTURES


def check_source(source: Source) -> None:
    """Refuse a name that stands for no backbone, without loading any."""
    if isinstance(source, nn.Module | Backbone) or is_architecture(source):
        return
    name = os.fspath(source)
    if name.startswith(TIMM):
        from backbone.networks.pretrained import settings_of

        settings_of(name.removeprefix(TIMM))
    elif not (name and Path(name).expanduser().exists()):
        raise HeadlabError(
            f"There is no backbone {name!r}. Give an architecture ({listing(ARCHITECTURES)}), "
            "timm:NAME, or the path of a checkpoint."
        )


def load_backbone(
    source: Source,
    image_size: int | None = None,
    *,
    data: ImageSet | None = None,
    module: nn.Module | None = None,
) -> Backbone:
    """A trained backbone. `data` supplies the preprocessing of weights that carry none.

    `module` is the user's own network, for a folder that was trained from one.
    """
    if isinstance(source, Backbone):
        return _resized(source, image_size)
    if isinstance(source, nn.Module):
        return wrap_module(source, _module_preprocessing(source, image_size, data))
    check_source(source)
    name, path = os.fspath(source), Path(source).expanduser()
    if name.startswith(TIMM):
        from backbone.networks.pretrained import load_pretrained

        return load_pretrained(name.removeprefix(TIMM), image_size)
    if is_architecture(source):
        raise HeadlabError(
            f"{name} has no weights yet. Run `train`, and give the folder it writes."
        )
    if path.is_file() and path.name not in (MARKER, WEIGHTS):
        return _load_foreign(path, image_size, data)
    folder = path if path.is_dir() else path.parent
    own = None if module is None else _flattened(module)
    return _resized(read_backbone(folder, own), image_size)


def new_backbone(architecture: str, preprocessing: Preprocessing) -> Backbone:
    """One of our architectures with fresh weights."""
    blueprint = Blueprint(architecture, preprocessing.geometry.size)
    if blueprint.size < SMALLEST_SIZE:
        raise HeadlabError(f"{architecture} needs an --image-size of at least {SMALLEST_SIZE}.")
    return Backbone(architecture, blueprint.build(), blueprint, preprocessing, History("none"))


def wrap_module(module: nn.Module, preprocessing: Preprocessing) -> Backbone:
    """A copy of any module that maps normalised images to features, as a backbone."""
    blueprint = Blueprint(None, preprocessing.geometry.size)
    return Backbone(type(module).__name__, _flattened(module), blueprint, preprocessing)


def usual_preprocessing(
    data: ImageSet | None, size: int | None, largest: int = 84
) -> Preprocessing:
    """The benchmark's own; otherwise the images' own size, up to `largest`."""
    if data and data.size and data.mean and data.deviation:
        return Preprocessing(Geometry(size or data.size), data.mean, data.deviation)
    own = max(SMALLEST_SIZE, min((data and data.side) or largest, largest))
    return Preprocessing(Geometry(size or own), *IMAGENET_COLOURS)


def _flattened(module: nn.Module) -> nn.Module:
    return nn.Sequential(copy.deepcopy(module), nn.Flatten()).to("cpu", torch.float32)


def _module_preprocessing(
    module: nn.Module, size: int | None, data: ImageSet | None
) -> Preprocessing:
    if settings := getattr(module, "pretrained_cfg", None):
        from backbone.networks.pretrained import preprocessing_of

        return preprocessing_of(settings, size)
    return usual_preprocessing(data, size, largest=224)


def _resized(backbone: Backbone, size: int | None) -> Backbone:
    if size in (None, backbone.preprocessing.geometry.size):
        return backbone
    geometry = replace(backbone.preprocessing.geometry, size=size)
    resized = replace(backbone, preprocessing=replace(backbone.preprocessing, geometry=geometry))
    # What was learned beside the network fits only embeddings of the old width.
    return resized if resized.dim == backbone.dim else replace(resized, beside={}, extras={})


def _load_foreign(path: Path, size: int | None, data: ImageSet | None) -> Backbone:
    found = ForeignCheckpoint(path)
    known = benchmark_named(found.dataset)
    usual = known or BENCHMARKS.get((data and data.benchmark) or "", MINI)
    size = size or usual.size
    # FEAT normalises every data set alike, and crops the photos that it resizes.
    colours = MINI if found.from_feat else usual
    cropped = found.from_feat and not (data and data.side)
    geometry = Geometry(size, FEAT_CROP if cropped else 1.0)
    blueprint = Blueprint(found.architecture, size)
    network = blueprint.build()
    load_every_tensor(network, found.network, path)
    if found.beside:
        say(f"{path.name}: set aside as no part of the embedding: {listing(found.beside)}.")
    if known:
        seen = sorted(set().union(*(known.splits[split] for split in found.trained_splits)))
        history = History(f"{known.title} ({', '.join(found.trained_splits)})", seen)
    else:
        history = History("unknown: the checkpoint does not name its training classes")
        say(
            f"{path.name} does not say what it was trained on, so it gets {usual.title}'s "
            "preprocessing. Check that it has seen none of the classes that you will score."
        )
    preprocessing = Preprocessing(geometry, colours.mean, colours.deviation)
    name = f"{found.architecture} (imported)"
    return Backbone(name, network, blueprint, preprocessing, history, found.beside)
