"""Embedding the validation images with the network in training, for the caller to score."""

from collections.abc import Callable

import numpy as np
from torch import nn

from backbone.augmentation import Viewer
from backbone.data.imageset import ImageSet
from backbone.embedding import Embedder
from backbone.networks.model import Backbone
from backbone.recipes.base import Recipe

MOST_IMAGES, FEWEST_A_CLASS = 10_000, 20

Scores = dict[str, float]  # few-shot accuracies in percent, by the name of their setting
# From raw validation embeddings [n, d], their rows in the split, and any head in training.
Scoring = Callable[[np.ndarray, np.ndarray, nn.Module | None], Scores]


class Validator:
    """`spare` is a copy of the recipe's backbone on the CPU, whose weights this replaces."""

    def __init__(self, data: ImageSet, recipe: Recipe, spare: Backbone, score: Scoring) -> None:
        self.recipe, self.spare, self.score = recipe, spare, score
        split = data.splits["val"]
        labels = split.items.labels
        most = max(FEWEST_A_CLASS, MOST_IMAGES // len(split.items.class_names))
        members = (np.flatnonzero(labels == label) for label in np.unique(labels))
        self.rows = np.concatenate([each[:: max(1, len(each) // most)][:most] for each in members])
        self.viewer = Viewer(spare.preprocessing, side=data.side)
        self.pixels = split.pixels(self.viewer.source, self.rows)

    def __call__(self) -> Scores:
        self.spare.network.load_state_dict(self.recipe.network.state_dict())
        raw = Embedder(self.spare, self.recipe.hardware, self.viewer).embed_pixels(self.pixels)
        if not (np.isfinite(raw).all() and raw.any(axis=1).all()):
            return {"embeddings": np.nan}
        return self.score(raw, self.rows, getattr(self.recipe, "head", None))


def describe_scores(scores: Scores) -> str:
    each = (f"{name.replace('_', '-')} {score:.2f}%" for name, score in scores.items())
    return f"validation {', '.join(each)}"
