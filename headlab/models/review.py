"""What a fit tells its user: the accuracy to expect, confused classes and doubtful photos."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cache.errors import listing
from headlab.episodes.features import Features
from headlab.models.folds import members
from headlab.models.learning import Learned

MISLABELLED, DUPLICATED = "mislabelled", "duplicated"
SUSPICIOUS_ODDS = 20  # for another class against a held-out photo's own label
SHOWN = 10


class Doubt(NamedTuple):
    photo: str
    label: str
    looks: str
    why: str


def doubts(features: Features, learned: Learned) -> list[Doubt]:
    """The photos worth a second look, with the gravest of each kind first."""
    ids, names, labels = features.ids, features.class_names, features.labels
    trial, rows = learned.validation.chosen, learned.validation.rows
    suspects = np.flatnonzero(trial.confidence > SUSPICIOUS_ODDS * trial.belief)
    found = []
    for at in suspects[trial.belief[suspects].argsort(kind="stable")]:
        why = f"looks like {names[trial.predicted[at]]} ({trial.confidence[at]:.0%})"
        found.append(Doubt(ids[rows[at]], names[labels[rows[at]]], MISLABELLED, why))
    pairs = [(row, first) for first, *others in members(learned.copies) for row in others]
    for row, first in sorted(pairs, key=lambda pair: labels[pair[0]] == labels[pair[1]]):
        clash = f", which is labelled {names[labels[first]]}" * bool(labels[row] != labels[first])
        why = f"a copy or near-copy of {ids[first]}{clash}"
        found.append(Doubt(ids[row], names[labels[row]], DUPLICATED, why))
    return found


def summary(features: Features, learned: Learned, found: Sequence[Doubt]) -> list[str]:
    validation, names = learned.validation, features.class_names
    picked = len(validation.trials) > 1 and len(validation.rows)
    how = f", chosen among {len(validation.trials)} by cross-validation" if picked else ""
    lines = [f"Head: {learned.model.head}{how}.", *_estimate(features, learned)]
    pairs = np.sort([validation.labels, validation.chosen.predicted], axis=0).T.tolist()
    mixed = Counter((one, other) for one, other in pairs if one != other).most_common()
    confused = [f"{names[one]} and {names[other]}: {count}" for (one, other), count in mixed]
    lines += _section("Confused classes, with their errors", confused)
    for kind in (MISLABELLED, DUPLICATED):
        listed = [f"{doubt.photo}: {doubt.why}" for doubt in found if doubt.looks == kind]
        lines += _section(f"Photos that look {kind}", listed)
    return lines


def _estimate(features: Features, learned: Learned) -> list[str]:
    validation, sizes = learned.validation, np.bincount(features.labels)
    untested = np.setdiff1d(features.labels, validation.labels)
    alike = " --copy-distance 0 takes only identical photos for copies." * bool(
        (sizes[untested] > 1).any()
    )
    if not len(validation.rows):
        return [
            "No estimate of accuracy: each class has one photo, or one group of near-copies, so "
            f"none could be held out. Confidences follow a default and are rough.{alike}"
        ]
    low, high = validation.interval
    lines = [
        f"Estimated accuracy: {validation.accuracy:.1%} (95% interval {low:.1%} to {high:.1%}), "
        f"from {len(validation.rows):,} held-out photos."
    ]
    if abs(validation.balanced_accuracy - validation.accuracy) > 0.005:
        lines.append(f"With all classes counting alike, it is {validation.balanced_accuracy:.1%}.")
    trained = features.store.provenance.trained_classes if features.store else ()
    if seen := sorted(set(features.class_names) & set(trained)):
        lines.append(
            f"The backbone was trained on the classes {listing(seen, 4)}. If it saw these very "
            "photos, the estimate and the confidences are too high."
        )
    if len(untested):
        names = listing(features.class_names[label] for label in untested)
        lines.append(
            f"It leaves out classes with one photo, or one group of near-copies: {names}.{alike}"
        )
    return lines


def _section(title: str, entries: Sequence[str]) -> list[str]:
    rest = [f"and {len(entries) - SHOWN:,} more"] * (len(entries) > SHOWN)
    return [f"{title}:", *(f"  {entry}" for entry in [*entries[:SHOWN], *rest])] if entries else []
