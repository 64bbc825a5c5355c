"""A trained head's folder: head.json beside one file of weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from cache.errors import HeadlabError, unknown
from cache.files import read_typed, write_json
from cache.fingerprints import fingerprint
from cache.options import Option, build
from cache.tensors import (
    Tensors,
    fingerprint_tensors,
    load_every_tensor,
    read_tensors,
    write_tensors,
)
from headlab.contract.head import Head, Origin, Setting
from headlab.contract.registry import find_head
from headlab.episodes.protocol import Protocol
from headlab.metatraining.head import LearnedHead

FORMAT, FORMAT_VERSION = "headlab head", 1
MARKER = "head.json"


@dataclass(frozen=True)
class Description:
    """What head.json holds. It names one of our heads or none, and never any code."""

    name: str  # empty for a user's module
    label: str
    options: dict[str, Any]
    keywords: dict[str, Any]  # what a user's constructor was given
    protocol: Protocol
    origin: Origin
    store: str  # its fingerprint
    dim: int = 0
    classes: int = 0
    training_curve: list[dict[str, Any]] = field(default_factory=list)
    weights: str | None = None  # their digest, once training is over

    @property
    def request(self) -> str:
        asked = self.name or self.label, self.options, self.keywords, self.protocol, self.store
        return fingerprint(msgspec.to_builtins(asked))

    @property
    def digest(self) -> str:
        return fingerprint(msgspec.to_builtins(self))

    @property
    def file(self) -> str:
        """Named by content, so that replacing a head is the one step of replacing head.json."""
        return f"weights-{self.digest[:12]}.safetensors"

    def write(self, folder: Path) -> None:
        format = {"format": FORMAT, "format_version": FORMAT_VERSION}
        write_json(folder / MARKER, format | msgspec.to_builtins(self))


@dataclass(frozen=True)
class SavedHead:
    folder: Path
    description: Description
    tensors: Tensors

    def revive(self, kind: type[LearnedHead], options: Mapping[str, Any], **fields: Any) -> Head:
        """The prepared head. Only options that training never read may change."""
        saved, given = self.description, {k.replace("-", "_"): v for k, v in options.items()}
        transfer = Option("transfer", bool, False).convert(given.pop("transfer", False))
        for key in given.keys() - set(kind.scoring_options):
            raise unknown("option of a saved head", key, ["transfer", *kind.scoring_options])
        head = build(kind, saved.options | given | fields, kind.name)
        head.setting = Setting(saved.protocol, dim=saved.dim)
        head.build_network(saved.dim, saved.classes)
        load_every_tensor(head.network, self.tensors, self.folder)
        head.origin = replace(saved.origin, backbone_fingerprint=None) if transfer else saved.origin
        head.training_curve = saved.training_curve
        return head


def read_description(folder: Path) -> Description:
    return read_typed(folder / MARKER, FORMAT, FORMAT_VERSION, Description)


def read_head(folder: Path) -> SavedHead:
    saved = read_description(folder)
    if saved.weights is None:
        raise HeadlabError(f"The head {folder} is unfinished. To resume, run meta-train again.")
    if not (folder / saved.file).is_file():
        raise HeadlabError(f"The head {folder} has no weights that match its {MARKER}.")
    tensors, digest = read_tensors(folder / saved.file)
    if digest != saved.digest:
        raise HeadlabError(f"The weights in {folder} belong to another head.")
    return SavedHead(folder, saved, tensors)


def load_head(folder: Path, options: Mapping[str, Any]) -> Head:
    """The head that meta-train saved. `transfer=true` lets it score another backbone's features."""
    saved = read_head(folder)
    name = saved.description.name
    if not name:
        raise HeadlabError(
            f"{folder} holds the weights of a module of your own, and no code. Name that too: "
            f"FILE.py:CLASS:weights={folder}."
        )
    kind = find_head(name)
    if not (isinstance(kind, type) and issubclass(kind, LearnedHead)):
        raise HeadlabError(f"{folder} names {name}, which is not a meta-trained head.")
    return saved.revive(kind, options)


def write_head(folder: Path, head: LearnedHead, asked: Description) -> Description:
    """Save a trained head. The folder's earlier one stays usable until this one is whole."""
    tensors = head.network.state_dict()
    saved = replace(
        asked,
        dim=head.dim,
        classes=head.classes,
        training_curve=list(head.training_curve),
        weights=fingerprint_tensors(tensors),
    )
    write_tensors(folder / saved.file, tensors, saved.digest)
    saved.write(folder)
    return saved
