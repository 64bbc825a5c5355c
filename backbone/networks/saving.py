"""A backbone as a folder, `network.json` beside `weights.safetensors`, that opens offline."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from torch import nn

from backbone.networks.architectures import Blueprint
from backbone.networks.model import Backbone, History, Preprocessing
from cache.errors import HeadlabError
from cache.files import read_typed, write_json
from cache.fingerprints import fingerprint
from cache.progress import say
from cache.tensors import load_every_tensor, prefixed, read_tensors, under, write_tensors

FORMAT, FORMAT_VERSION = "headlab network", 2
MARKER, WEIGHTS = "network.json", "weights.safetensors"

State = Literal["training", "diverged", "finished"]


@dataclass(frozen=True)
class Description:
    name: str
    state: State
    blueprint: Blueprint
    preprocessing: Preprocessing
    history: History

    @property
    def fingerprint(self) -> str:
        content = msgspec.to_builtins(self)
        if not self.history.validation_classes:  # as in version 1, which did not record them
            del content["history"]["validation_classes"]
        return fingerprint(content)


def save_backbone(backbone: Backbone, folder: Path, state: State = "finished") -> None:
    """Write into a folder that the caller owns. While `training` there are no weights to write."""
    description = Description(
        backbone.name, state, backbone.blueprint, backbone.preprocessing, backbone.history
    )
    folder.mkdir(parents=True, exist_ok=True)
    if state != "training":
        tensors = prefixed("network.", backbone.network.state_dict())
        tensors |= prefixed("beside.", backbone.beside) | prefixed("extras.", backbone.extras)
        write_tensors(folder / WEIGHTS, tensors, description.fingerprint)
    header = {"format": FORMAT, "format_version": FORMAT_VERSION}
    write_json(folder / MARKER, header | msgspec.to_builtins(description))


def read_description(folder: Path) -> Description:
    return read_typed(folder / MARKER, FORMAT, FORMAT_VERSION, Description)


def read_backbone(folder: Path, module: nn.Module | None = None) -> Backbone:
    """The saved backbone. One that was a user's own module needs that module to load into."""
    saved = read_description(folder)
    if saved.state == "training":
        raise HeadlabError(
            f"The training of {folder} is unfinished. To resume, run the command that began it."
        )
    if saved.state == "diverged":
        say(f"The training of {folder} diverged; this is its last good checkpoint.")
    if saved.blueprint.architecture is None and module is None:
        raise HeadlabError(
            f"{folder} holds weights for a module of your own, whose code is not saved. "
            "Load it from Python: load_backbone(folder, module=YourModule())."
        )
    return read_weights(folder, saved, saved.blueprint.build(module))


def read_weights(folder: Path, saved: Description, network: nn.Module) -> Backbone:
    """Load the folder's weights into `network`, which was built as `saved` describes."""
    tensors, belongs_to = read_tensors(folder / WEIGHTS)
    if belongs_to != saved.fingerprint:
        raise HeadlabError(f"{folder} is damaged: {MARKER} and {WEIGHTS} do not belong together.")
    load_every_tensor(network, under("network.", tensors), folder)
    return Backbone(
        saved.name,
        network,
        saved.blueprint,
        saved.preprocessing,
        saved.history,
        under("beside.", tensors),
        under("extras.", tensors),
    )
