"""Shot-Free (Ravichandran et al., 2019): one model for any ways and any shots of each class.

A class is an identity on the sphere, and an image's logit is its scaled cosine to that identity.
"""

from collections.abc import Container
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cache.draws.sampler import Shape
from cache.options import option, option_as_in
from cache.progress import say
from cache.tensors import Tensors
from headlab.episodes.batch import Batch
from headlab.episodes.features import Features
from headlab.heads.cosine import Cosine
from headlab.metatraining.head import LearnedHead
from headlab.metatraining.tasks import Tasks
from headlab.shotfree.network import ShotFreeNetwork
from headlab.shotfree.solving import Fit, learn_classes, span


class ShotFree(LearnedHead):
    """Shot-Free: class identities on the sphere, under a metric learned on the base classes."""

    name = "shot-free"
    needs_base = False
    scoring_options = ("fit", "adaptation")

    fit: Fit = option(
        "means", "What a support decides: means, identities, or those and the metric."
    )
    adaptation: float = option(
        0.2, "How far the metric may move, with fit=metric.", least=0, most=100
    )
    width: int = option(1, "Width of the identities, in feature widths.", least=1, most=16)
    identity_map: Literal["project", "lift"] = option(
        "project", "Narrow wide identities to the features, or lift the features to them."
    )
    scale: float = option(10.0, "The logits' scale before training.", least=1, most=100)
    entropy_weight: float = option(1.0, "Weight of the predictions' entropy.", least=0)
    dropout: float = option(0.1, "Dropout on the features in training.", least=0, most=0.95)
    retrain: bool = option(False, "Meta-train, though the backbone was trained by shot-free.")
    steps: int = option_as_in(LearnedHead, "steps", 500)
    augment: bool = option_as_in(LearnedHead, "augment", False)
    validations: int = option_as_in(LearnedHead, "validations", 5)
    train_ways: int | None = option(None, "Ways in training [5, whatever the test].", least=2)
    train_shots: int | None = option(None, "Images a class beside the queries [1 to 5].", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["threadsafe"] = self.fit == "means"

    def new_network(self, dim: int, classes: int) -> nn.Module:
        return ShotFreeNetwork(dim, classes, self.width, self.identity_map == "lift", self.scale)

    def training_shape(self, tested: Shape | None = None) -> Shape:
        return super().training_shape(Shape(5, 5, 1, 5, 0))

    def trains(self, base: Features | None, dim: int, extras: Container[str]) -> bool:
        return self.retrain or self.width > 1 or bool(base and "shot_free_scale" not in extras)

    def prepare(self, base: Features | None, validation: Features | None) -> None:
        extras = self.extras
        learning = base if self.trains(base, self.setting.dim, extras) else None
        # With no width the network is only its scale, and the metric is the features' own.
        self.build_network(*((learning.dim, len(learning.class_names)) if learning else (0, 0)))
        if recipe := "shot_free_scale" in extras:
            self.model.log_scale.data.copy_(extras["shot_free_scale"].log().squeeze())
        if learning:
            self.model.place_identities(_base_identities(learning, extras))
            self.train(learning, validation)
        else:
            why = "the backbone was trained by shot-free" if recipe else "there are no base classes"
            say(f"{self.label} compares the features as they are, since {why}.")

    def loss(self, network: nn.Module, tasks: Tasks) -> Tensor:
        images = functional.dropout(torch.cat([tasks.support, tasks.query], 1), self.dropout)
        labels = torch.cat([tasks.labels, tasks.query_labels], 1)
        return self.model.loss(images, labels, tasks.classes, self.entropy_weight)

    def scores(self, batch: Batch) -> np.ndarray:
        batch, scale = batch.mapped(self.embed) if self.dim else batch, self.learned_scale
        if self.fit == "means":
            return scale * Cosine().scores(batch)
        support, labels, query = self.upload(batch.support, batch.support_labels, batch.query)
        basis, coordinates = span(support)
        classes = learn_classes(coordinates, labels, self.fit, scale, self.adaptation)
        return (scale * classes.cosines(query @ basis)).cpu().numpy()

    def embed(self, rows: np.ndarray, norms: np.ndarray | None = None) -> np.ndarray:
        """Features [..., d] under the meta-trained metric, at unit length."""
        with torch.no_grad():
            return self.model.embed(torch.tensor(rows)).numpy() if self.dim else rows

    @property
    def model(self) -> ShotFreeNetwork:
        return cast(ShotFreeNetwork, self.network)

    @property
    def learned_scale(self) -> float:
        return self.model.log_scale.exp().item()

    def block_size(self, shape: Shape, dim: int) -> int:
        if self.fit == "means":
            return Cosine().block_size(shape, dim)
        return 8 * super().block_size(shape, dim)  # the solver's many steps are on small arrays


def _base_identities(base: Features, extras: Tensors) -> Tensor:
    """Those learned with the backbone, if on these classes, and else the classes' sums."""
    identities = extras.get("shot_free_identities")
    trained = base.store.provenance.trained_classes if base.store else []
    if identities is not None and trained == list(base.class_names):
        narrowing = extras.get("shot_free_metric")
        return identities if narrowing is None else identities @ narrowing.T
    sums = torch.zeros(len(base.class_names), base.dim)
    return sums.index_add_(0, torch.tensor(base.labels), torch.from_numpy(base.embeddings))
