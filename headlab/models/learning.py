"""From labelled features to a model, and the evidence on how good it is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headlab.contract.head import Head
from headlab.contract.spec import as_heads
from headlab.episodes.features import Features
from headlab.models.calibration import unknown_threshold
from headlab.models.fitting import Examples, ready
from headlab.models.folds import merge, near_copies
from headlab.models.model import Model
from headlab.models.validation import Validation

REGRESSION_UP_TO = 200_000  # photos times classes; past it, ten fits are no longer quick


@dataclass(frozen=True)
class Learned:
    model: Model
    validation: Validation
    copies: np.ndarray  # a number for each row, the same for near-copies


def candidates(labels: np.ndarray) -> list[Head]:
    """The heads to choose among, with the one that is usually best first."""
    heads = as_heads("lda") + as_heads("lda:shrinkage=0.2,5")
    sizes = np.bincount(labels)
    # Regression neglects small classes, and no fold would show that for a class of one.
    if sizes.min() > 1 and len(labels) * len(sizes) <= REGRESSION_UP_TO:
        heads += as_heads("lr:C=10,100")
    return heads


def learn(
    features: Features,
    heads: Sequence[Head] = (),
    *,
    copy_distance: float,
    unknown_rate: float = 0.05,
    device: str = "auto",
) -> Learned:
    """Choose among `heads`, or among the usual ones, then fit and calibrate the choice."""
    prepared = [ready(head, features, device) for head in heads or candidates(features.labels)]
    examples, copies = Examples.of(features), near_copies(features.embeddings, copy_distance)
    validation = Validation(prepared, examples, merge(copies, features.groups))
    centres = examples.centres()
    threshold = unknown_threshold(validation.familiarity(), centres, unknown_rate)
    names, head = list(features.class_names), validation.chosen.head.label
    return Learned(Model(names, head, validation.scorer(), centres, threshold), validation, copies)
