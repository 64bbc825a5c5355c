"""timm's pretrained models, each with its own preprocessing."""

from typing import Any

import timm
from torch import nn

from backbone.data.decoding import Geometry
from backbone.networks.architectures import TIMM, Blueprint
from backbone.networks.model import Backbone, History, Preprocessing
from cache.errors import HeadlabError, unknown

# DINOv2 ends its training at 518 px, but is evaluated at 224, for a fifth of the work.
DINOV2_SIZE = 224
# By the words in timm's tags.
CORPORA = {
    "in1k": "ImageNet-1k",
    "in12k": "ImageNet-12k",
    "in21k": "ImageNet-21k",
    "in22k": "ImageNet-22k",
    "lvd142m": "LVD-142M, which includes ImageNet-22k",
}


def load_pretrained(name: str, size: int | None) -> Backbone:
    settings = settings_of(name)
    if not settings.has_weights:
        raise HeadlabError(f"timm has no pretrained weights for {name}.")
    name = f"{name.partition('.')[0]}.{settings.tag}" if settings.tag else name
    size = size or (DINOV2_SIZE if "dinov2" in name else settings.input_size[-1])
    corpora = [CORPORA[word] for word in (settings.tag or "").split("_") if word in CORPORA]
    return Backbone(
        TIMM + name,
        create(name, size, pretrained=True),
        Blueprint(TIMM + name, size),
        preprocessing_of(settings.to_dict(), size),
        History(", then ".join(corpora) or f"see timm's model card for {name}"),
    )


def create(name: str, size: int, pretrained: bool) -> nn.Module:
    """The model without its classifier."""
    sized: dict[str, Any] = {"img_size": size} if settings_of(name).fixed_input_size else {}
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **sized)
    except Exception as error:  # the hub's client has errors of its own, and models assert
        raise HeadlabError(f"Cannot load {TIMM}{name} at {size} px: {error}") from None


def preprocessing_of(settings: dict[str, Any], size: int | None) -> Preprocessing:
    geometry = Geometry(
        size or settings["input_size"][-1],
        min(settings["crop_pct"], 1.0),
        settings.get("crop_mode") == "squash",
        settings["interpolation"],
    )
    return Preprocessing(geometry, tuple(settings["mean"]), tuple(settings["std"]), "resized-crop")


def settings_of(name: str) -> Any:
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise unknown("timm model", architecture, timm.list_models())
    try:
        return timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        known = timm.list_pretrained(f"{architecture}.*")
        raise unknown("timm weights", name, known) from None
