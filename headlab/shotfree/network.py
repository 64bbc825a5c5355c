"""Equation 9 of Shot-Free with the features fixed: a metric, a scale and an identity a class."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from headlab.metatraining.layers import class_means, classify, linear


class ShotFreeNetwork(nn.Module):
    """Identities are `width` times as wide as the features.

    They meet through a linear layer that narrows them (section 5.2), or with `lift` through a
    metric that widens the features (equation 14). Untrained, it compares plain cosines.
    """

    def __init__(self, dim: int, classes: int, width: int, lift: bool, scale: float) -> None:
        super().__init__()
        widening = nn.init.orthogonal_(torch.empty(width * dim, dim)) if width > 1 else None
        self.metric = nn.Parameter(widening if lift and widening is not None else torch.eye(dim))
        self.narrowing = None if lift or widening is None else nn.Parameter(widening.T.contiguous())
        self.identities = nn.Parameter(torch.zeros(classes, width * dim))
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    @torch.no_grad()
    def place_identities(self, means: Tensor) -> None:
        """Start each base class's identity in the direction of its mean [classes, d]."""
        directions = self.embed(means)
        self.identities.copy_(directions if self.narrowing is None else directions @ self.narrowing)

    def embed(self, features: Tensor) -> Tensor:
        apply = functional.linear if self.training else linear
        mapped = apply(features, self.metric).to(features.dtype)
        return functional.normalize(mapped, dim=-1)

    def logits(self, embedded: Tensor, identities: Tensor) -> Tensor:
        """Equation 17."""
        weights = self.log_scale.exp() * functional.normalize(identities.to(embedded.dtype), dim=2)
        return classify(embedded, weights, weights.new_zeros(1))

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return self.logits(self.embed(query), class_means(self.embed(support), labels))

    def loss(
        self, images: Tensor, labels: Tensor, classes: Tensor, entropy_weight: float
    ) -> Tensor:
        """Over each episode's `classes` [B, ways] alone, with no support and no query."""
        identities = functional.embedding(classes, self.identities)
        if self.narrowing is not None:
            identities = functional.linear(identities, self.narrowing)
        log_p = self.logits(self.embed(images), identities).log_softmax(2)
        entropy = -(log_p.exp() * log_p).sum(2).mean()
        return functional.nll_loss(log_p.mT, labels) + entropy_weight * entropy
