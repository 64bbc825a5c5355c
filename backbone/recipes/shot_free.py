"""Shot-Free (Ravichandran et al., 2019): an identity for each class, learned with the network.

An episode only limits the softmax to its classes. It has no support and no query, hence no shot.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from backbone.recipes.base import FIRST_SCALE, Ingredients, Recipe
from cache.tensors import Tensors


class ShotFree(Recipe):
    def __init__(self, given: Ingredients) -> None:
        super().__init__(given)
        dim = given.backbone.dim  # a lift, equation 14's W, is already the network's last layer
        width = dim * (self.options.identity_width if self.options.identity_map == "project" else 1)
        self.identities = nn.Parameter(torch.randn(given.classes, width) / math.sqrt(width))
        self.metric = nn.Linear(width, dim, bias=False) if width != dim else nn.Identity()
        self.log_scale = nn.Parameter(torch.tensor(math.log(FIRST_SCALE)))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        classes, ways = self.ways_of(labels)
        features = functional.dropout(self.embed(images), self.options.dropout, self.training)
        z = functional.normalize(features, dim=1).unflatten(0, labels.shape)  # [episodes, n, d]
        chosen = functional.embedding(classes, self.identities)
        c = functional.normalize(self.metric(chosen), dim=2)  # [episodes, ways, d]
        scale = self.log_scale.exp()
        log_p = (scale * z @ c.mT).log_softmax(2).flatten(0, 1)  # equation 17
        entropy = -(log_p.exp() * log_p).sum(1).mean()
        loss = functional.nll_loss(log_p, ways.flatten()) + self.options.entropy_weight * entropy
        # The entropy term rewards a large scale, under which classes need not be compact.
        return loss + self.options.scale_decay / 2 * scale**2

    def extras(self) -> Tensors:
        learned = {"shot_free_identities": self.identities, "shot_free_scale": self.log_scale.exp()}
        if isinstance(self.metric, nn.Linear):
            learned["shot_free_metric"] = self.metric.weight
        return learned
