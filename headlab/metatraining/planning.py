"""Fitting the training and validation tasks to the classes that there are."""

from dataclasses import dataclass

import numpy as np

from cache.draws.sampler import Shape
from cache.errors import HeadlabError, listing
from headlab.episodes.features import Features

HELD_OUT_SHARE = 0.2
VALIDATION_QUERIES = 15


@dataclass(frozen=True)
class Supply:
    """Some classes of a split, and a shape of task that they can all give."""

    features: Features
    classes: np.ndarray
    shape: Shape


@dataclass(frozen=True)
class Plan:
    training: Supply
    validation: Supply | None
    remarks: list[str]


def make_plan(
    base: Features, validation: Features | None, wanted: Shape, least_ways: int, fixed_ways: bool
) -> Plan:
    """Tasks like `wanted`. Small splits get fewer queries, and as few as `least_ways`."""
    training, remarks = _supply(base, wanted), []
    if len(training.classes) < least_ways:
        raise HeadlabError(
            f"Meta-training needs {least_ways} classes of over {wanted.max_shots} images, but "
            f"{base.name} has {len(training.classes)}. Lower train_ways or train_shots."
        )
    if small := np.setdiff1d(np.arange(len(base.class_names)), training.classes).tolist():
        names = listing(base.class_names[label] for label in small)
        remarks.append(f"These base classes have too few images, and are left out: {names}.")
    if training.shape.max_ways < wanted.max_ways:
        remarks.append(f"The base classes allow {training.shape.max_ways} ways at most.")
    checking = training.shape._replace(queries=VALIDATION_QUERIES)
    if validation is not None and validation is not base:
        supply = _supply(validation, checking)
        if len(supply.classes) >= (checking.ways if fixed_ways else 2):
            return Plan(training, supply, remarks)
    classes = np.random.default_rng(0).permutation(training.classes)
    held = max(checking.ways, round(HELD_OUT_SHARE * len(classes)))
    lack = "No validation classes fit these tasks"
    if len(classes) - held < max(held, checking.max_ways):
        remarks.append(f"{lack}, and no base class can be spared, so the last step is kept.")
        return Plan(training, None, remarks)
    remarks.append(f"{lack}, so {held} base classes are held out for early stopping.")
    kept = Supply(base, classes[held:], training.shape)
    return Plan(kept, Supply(base, classes[:held], _narrowed(training.shape, held)), remarks)


def _supply(features: Features, wanted: Shape) -> Supply:
    """The smallest quarter of the classes do not set the number of queries, and may be left out."""
    spare = _usable_images(features) - wanted.max_shots
    queries = min(wanted.queries, int(np.quantile(spare[spare > 0], 0.25))) if any(spare > 0) else 1
    classes = np.flatnonzero(spare >= queries)
    return Supply(features, classes, _narrowed(wanted._replace(queries=queries), len(classes)))


def _narrowed(shape: Shape, classes: int) -> Shape:
    return shape._replace(ways=min(shape.ways, classes), max_ways=min(shape.max_ways, classes))


def _usable_images(features: Features) -> np.ndarray:
    """For each class. The rest of the group that completes a support can give no query."""
    sizes = np.bincount(features.labels)
    if features.groups is None:
        return sizes
    pairs, counts = np.unique([features.labels, features.groups], axis=1, return_counts=True)
    largest = np.zeros_like(sizes)
    np.maximum.at(largest, pairs[0], counts)
    return sizes - largest + 1
