"""Classifying the base classes, alone or with the rotation task of the hypernetwork paper."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from backbone.recipes.base import Ingredients, Recipe


class Supervised(Recipe):
    def __init__(self, given: Ingredients) -> None:
        super().__init__(given)
        self.classifier = nn.Linear(given.backbone.dim, given.classes)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.classifier(self.embed(images)), labels)


class Rotation(Supervised):
    """Each image is shown four ways up, and the way is told from its class logits."""

    def __init__(self, given: Ingredients) -> None:
        super().__init__(given)
        self.rot_classifier = nn.Linear(given.classes, 4)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self.classifier(self.embed(turned(images, (0, 1, 2, 3))))  # [4 n, classes]
        turns = torch.eye(4, device=images.device).repeat_interleave(len(images), dim=0)
        rotation = functional.binary_cross_entropy_with_logits(self.rot_classifier(logits), turns)
        classes = functional.cross_entropy(logits, labels.repeat(4))
        return classes + self.options.rotation_weight * rotation


def turned(images: Tensor, quarters: tuple[int, ...]) -> Tensor:
    return torch.cat([images.rot90(turns, (2, 3)) for turns in quarters])
