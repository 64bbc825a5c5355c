"""Getting a head ready for some episodes, without letting it learn from their classes."""

import copy
from dataclasses import replace
from pathlib import Path

from cache.errors import HeadlabError, listing
from headlab.contract.head import Head, Origin, Setting
from headlab.episodes.features import Features
from headlab.episodes.sampling import Episodes


def check(head: Head, episodes: Episodes) -> None:
    """Raise, before any long work, if `head` cannot be scored soundly on `episodes`."""
    head.check(episodes)
    features = episodes.features
    origin = head.origin or _origin(head, features)
    if len({origin.backbone_fingerprint, features.backbone_fingerprint} - {None}) > 1:
        raise HeadlabError(
            f"{head.label} was prepared on another backbone's features than those of "
            f"{features.name}. For a saved head, add :transfer=true to use it all the same."
        )
    # Choosing the base or validation split is choosing to score classes that heads have met.
    if features.allow_seen or features.split == "train":
        return
    met = origin.base_classes + (() if features.split == "val" else origin.validation_classes)
    if seen := sorted(set(met) & set(features.class_names)):
        raise HeadlabError(
            f"{head.label} learns from, or is tuned on, {len(seen)} classes that it would be "
            f"scored on: {listing(seen)}. If those only share their names or numbers, rename them; "
            "to score them all the same, pass --allow-seen, or allow_seen=True to headlab.load."
        )


def prepare(
    head: Head, episodes: Episodes, device: str = "auto", folder: Path | None = None
) -> Head:
    """A copy of `head`, ready for `episodes`. One that was prepared before learns no more."""
    check(head, episodes)
    ready = copy.copy(head)
    if head.origin is not None:
        protocol = replace(head.setting.protocol, open_ways=episodes.protocol.open_ways)
        ready.setting = replace(head.setting, protocol=protocol, device=device)
        return ready
    features = episodes.features
    protocol = replace(episodes.protocol, ways=episodes.shape.ways)
    extras = features.store.extras() if features.store and learns(head) else {}
    ready.setting = Setting(protocol, device, folder, features.dim, extras)
    if learns(head):
        sources = [features.base, features.validation]
        if not type(head).prepare.__module__.startswith("headlab."):
            # What a user's head does to its features must not reach the heads after it.
            sources = [source and source.copy() for source in sources]
        ready.prepare(*sources)
    ready.origin = _origin(head, features)
    return ready


def learns(head: Head) -> bool:
    """Whether it has yet to learn or tune."""
    return type(head).prepare is not Head.prepare and head.origin is None


def _origin(head: Head, features: Features) -> Origin:
    if not learns(head):
        return Origin(None, (), ())
    sources = (features.base, features.validation)
    base, validation = (tuple(source.class_names) if source else () for source in sources)
    return Origin(features.backbone_fingerprint, base, validation)
