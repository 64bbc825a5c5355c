"""A second generation that learns from a trained network's class logits."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from backbone.recipes.base import Ingredients, Recipe
from backbone.recipes.classifying import turned


class Student(Recipe):
    def __init__(self, given: Ingredients) -> None:
        super().__init__(given)
        assert given.teacher is not None
        weight, bias = (given.teacher.beside[f"classifier.{name}"] for name in ("weight", "bias"))
        self.classifier = nn.Linear(given.backbone.dim, len(bias))
        device = self.hardware.device
        network = copy.deepcopy(given.teacher.network).eval().requires_grad_(False)
        network.to(device, memory_format=self.layout)  # type: ignore[call-overload]
        # In a tuple, the teacher is neither trained, saved nor switched to training mode.
        self.teacher = network, weight.to(device), bias.to(device)

    def divergence(self, logits: Tensor, images: Tensor, temperature: float) -> Tensor:
        """KL(teacher || student), times temperature squared to keep its gradient's size."""
        network, weight, bias = self.teacher
        with torch.no_grad():
            taught = functional.linear(self.embed(images, network), weight, bias)
        ours, theirs = ((each / temperature).log_softmax(1) for each in (logits, taught))
        return temperature**2 * (theirs.exp() * (theirs - ours)).sum(1).mean()


class Distill(Student):
    """RFS (Tian et al., 2020): half the labels, half the teacher."""

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self.classifier(self.embed(images))
        taught = self.divergence(logits, images, temperature=4)
        return 0.5 * functional.cross_entropy(logits, labels) + 0.5 * taught


class Skd(Student):
    """SKD (Rajasegaran et al., 2020): stay by the teacher, and answer alike upside down."""

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        upright, upside_down = self.classifier(self.embed(turned(images, (0, 2)))).chunk(2)
        distance = torch.linalg.vector_norm(upright - upside_down, dim=1).mean()
        return self.divergence(upright, images, temperature=2) + 0.1 / 3 * distance
