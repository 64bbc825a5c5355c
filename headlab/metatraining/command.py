"""`meta-train`: training one head on a store's base classes, and saving it."""

import copy
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from cache.devices import choose_device
from cache.draws.sampler import Shape
from cache.errors import HeadlabError, listing
from cache.files import claimable, owning
from cache.options import options_of
from cache.progress import say
from cache.store import Store
from headlab.contract.head import Origin, Setting
from headlab.contract.registry import built_in_heads
from headlab.contract.spec import as_head
from headlab.episodes.features import Features
from headlab.episodes.protocol import Protocol
from headlab.metatraining.head import LearnedHead
from headlab.metatraining.options import MetaTrainOptions
from headlab.metatraining.saving import (
    FORMAT,
    MARKER,
    Description,
    read_description,
    read_head,
    write_head,
)

WORK = "training"  # the checkpoint, until the head is saved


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
            saved = write_head(out, learner, wanted)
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
    folder = out if out.parent.name or out.is_absolute() else f"./{out}"  # or it may name a head
    spec = shlex.quote(str(folder) if saved.name else f"FILE.py:CLASS:weights={out}")
    return "\n".join([*lines, f"To score it, give sweep-heads --head {spec}"])
