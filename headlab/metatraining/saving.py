"""`meta-train`, and the folder that it writes: head.json beside one file of weights."""

import copy
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from cache.devices import choose_device
from cache.draws.sampler import Shape
from cache.errors import HeadlabError, listing, unknown
from cache.files import claimable, owning, read_typed, write_json
from cache.fingerprints import fingerprint
from cache.options import Option, build, options_of
from cache.progress import say
from cache.store import Store
from cache.tensors import (
    Tensors,
    fingerprint_tensors,
    load_every_tensor,
    read_tensors,
    write_tensors,
)
from headlab.contract.head import Head, Origin, Setting
from headlab.contract.registry import built_in_heads, find_head
from headlab.contract.spec import as_head
from headlab.episodes.features import Features
from headlab.episodes.protocol import Protocol
from headlab.metatraining.head import LearnedHead
from headlab.metatraining.options import MetaTrainOptions

FORMAT, FORMAT_VERSION = "headlab head", 1
MARKER, WORK = "head.json", "training"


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


def meta_train(store: str, head: Any, out: Path, options: MetaTrainOptions) -> str:
    """Train a SPEC or a module on the store's base classes into the folder `out`, and sum it up."""
    choose_device(options.device)
    learner, opened = _learner(head), Store(store)
    base = Features.from_store(opened, "train")
    protocol = Protocol(
        options.ways, options.shots, max_ways=options.max_ways, max_shots=options.max_shots
    )
    learner.setting = Setting(
        protocol, options.device, out / WORK, dim=base.dim, extras=opened.extras()
    )
    if not learner.trains(base, base.dim, learner.setting.extras):
        raise HeadlabError(f"{learner.label} has nothing to learn from {store}: sweep it as it is.")
    plan = learner.plan(base, base.validation, learner.training_shape())
    wanted = _describe(learner, base, opened)
    with owning(out, MARKER, FORMAT):
        saved = _claim(out, wanted, options.overwrite)
        if saved is None:
            learner.prepare(base, base.validation)
            saved = _save(learner, wanted, out)
        for path in out.glob("weights-*.safetensors"):
            if path.name != saved.file:
                path.unlink()
        shutil.rmtree(out / WORK, ignore_errors=True)
    return _summary(saved, plan.training.shape, out)


def _learner(head: Any) -> LearnedHead:
    learner = as_head(head)
    if learner.origin is not None:
        raise HeadlabError(f"{learner.label} is trained already.")
    ours = type(learner).__module__.startswith("headlab.")
    if not (isinstance(learner, LearnedHead) and ours):
        names = [name for name, kind in built_in_heads().items() if issubclass(kind, LearnedHead)]
        raise HeadlabError(
            f"{learner.label} has no network to save; sweep-heads runs it as it is. meta-train "
            f"takes {listing(names)} or a torch module."
        )
    return copy.copy(learner)


def _describe(learner: LearnedHead, base: Features, store: Store) -> Description:
    declared = options_of(type(learner))
    options = {key: value for key, value in learner.options.items() if declared[key].help}
    validation = tuple(base.validation.class_names) if base.validation else ()
    origin = Origin(base.backbone_fingerprint, tuple(base.class_names), validation)
    keywords = getattr(learner, "keywords", {})
    protocol = learner.setting.protocol
    return Description(
        learner.name, learner.label, options, keywords, protocol, origin, store.fingerprint
    )


def _claim(out: Path, wanted: Description, overwrite: bool) -> Description | None:
    """The head in `out` if it is up to date. A finished one stays until its successor is saved."""
    found = claimable(out / MARKER, read_description, overwrite)
    if found is None or found.weights is None:
        wanted.write(out)
    elif found.request == wanted.request and wanted.name:
        with suppress(HeadlabError):
            read_head(out)
            say(f"The head {out} is up to date.")
            return found
    elif not overwrite:
        why = "your module may have changed since"
        why = why if found.request == wanted.request else "its store, episodes or options differ"
        raise HeadlabError(
            f"{out} holds {found.label}, and {why}. "
            "Give another --out, or --overwrite to replace it."
        )
    return None


def _save(learner: LearnedHead, wanted: Description, out: Path) -> Description:
    tensors = learner.network.state_dict()
    saved = replace(
        wanted,
        dim=learner.dim,
        classes=learner.classes,
        training_curve=list(learner.training_curve),
        weights=fingerprint_tensors(tensors),
    )
    write_tensors(out / saved.file, tensors, saved.digest)
    saved.write(out)
    return saved


def _summary(saved: Description, shape: Shape, out: Path) -> str:
    ways, shots = ("-to-".join(map(str, sorted(set(span)))) for span in (shape[:2], shape[2:4]))
    first = saved.training_curve[0]
    lines = [f"{out} holds {saved.label}, trained on {ways}-way {shots}-shot tasks."]
    if first["val_accuracy"] is not None:
        best = max(saved.training_curve, key=lambda point: point["val_accuracy"])
        lines.append(
            f"Validation accuracy was {first['val_accuracy']:.2f}% at the start, and "
            f"{best['val_accuracy']:.2f}% at step {best['step']:,}, which is kept."
        )
    spec = out if saved.name else f"FILE.py:CLASS:weights={out}"
    return "\n".join([*lines, f"To score it, give sweep-heads --head {spec}"])
