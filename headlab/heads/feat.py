"""FEAT (Ye et al., 2020): attention among the class means moves them before they are compared."""

import math
from collections.abc import Container

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cache.draws.sampler import Shape
from cache.options import option
from cache.progress import say
from cache.tensors import load_every_tensor, under
from headlab.contract.head import LinearHead
from headlab.episodes.batch import Batch
from headlab.episodes.features import Features
from headlab.metatraining.head import LearnedHead, default
from headlab.metatraining.layers import class_means, classify

TEMPERATURE, AUXILIARY_WEIGHT, DROPOUT = 0.2, 0.1, 0.1


class FeatNetwork(nn.Module):
    """For unit-length features, which it stretches to sqrt(d), the length that LayerNorm gives."""

    temperature: Tensor

    def __init__(
        self,
        dim: int,
        temperature: float = TEMPERATURE,
        auxiliary_weight: float = AUXILIARY_WEIGHT,
        dropout: float = DROPOUT,
    ) -> None:
        super().__init__()
        self.root, self.auxiliary_weight = math.sqrt(dim), auxiliary_weight
        self.project, self.output = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim)
        self.dropout, self.norm = nn.Dropout(dropout), nn.LayerNorm(dim)
        self.register_buffer("temperature", torch.tensor(temperature))
        for parameter in self.output.parameters():  # training starts from the plain means
            nn.init.zeros_(parameter)

    def adapt(self, members: Tensor, apart: Tensor | None = None) -> Tensor:
        """A set [B, n, d] after attention. Pairs that `apart` [B, n, n] marks do not meet."""
        tokens = self.root * members
        queries, keys, values = self.project(tokens).chunk(3, dim=2)
        appeal = queries @ keys.mT / self.root
        if apart is not None:
            appeal = appeal.masked_fill(apart, -torch.inf)
        return self.norm(tokens + self.dropout(self.output(appeal.softmax(2) @ values))) / self.root

    def classifier(self, centres: Tensor) -> tuple[Tensor, Tensor]:
        """Minus a unit-length query's squared distance to each centre, over the temperature."""
        return 2 * centres / self.temperature, -(1 + centres.square().sum(2)) / self.temperature

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return classify(query, *self.classifier(self.adapt(class_means(support, labels))))

    def auxiliary_loss(
        self, support: Tensor, labels: Tensor, query: Tensor, query_labels: Tensor
    ) -> Tensor:
        """Each image should be nearest to the centre of its own class, adapted as a set."""
        if not self.auxiliary_weight:
            return support.new_zeros(())
        images, classes = torch.cat([support, query], 1), torch.cat([labels, query_labels], 1)
        adapted = self.adapt(images, classes[:, :, None] != classes[:, None])
        logits = classify(images, *self.classifier(class_means(adapted, classes)))
        return self.auxiliary_weight * functional.cross_entropy(logits.mT, classes)


class Feat(LinearHead, LearnedHead):
    """FEAT: the nearest class mean, after one layer of attention among the means."""

    name = "feat"

    temperature: float = option(TEMPERATURE, "Divides the squared distances.", least=1e-4)
    auxiliary_weight: float = option(AUXILIARY_WEIGHT, "Weight of the contrastive loss.", least=0)
    dropout: float = option(DROPOUT, "Dropout on the attention's output.", least=0, most=0.95)
    retrain: bool = option(False, "Train afresh, though the backbone was tuned with a FEAT head.")
    steps: int = default(300, "steps")
    augment: bool = default(False, "augment")
    validations: int = default(6, "validations")

    def new_network(self, dim: int, classes: int) -> nn.Module:
        return FeatNetwork(dim, self.temperature, self.auxiliary_weight, self.dropout)

    def trains(self, base: Features | None, dim: int, extras: Container[str]) -> bool:
        return self.retrain or "head.project.weight" not in extras

    def prepare(self, base: Features | None, validation: Features | None) -> None:
        if self.trains(base, self.setting.dim, self.setting.extras):
            super().prepare(base, validation)
            return
        say(f"{self.label} uses the attention that was trained with the backbone.")
        self.build_network(self.setting.dim, 0)
        load_every_tensor(self.network, under("head.", self.extras), "The store's FEAT head")

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        with torch.no_grad():
            centres = self.runner.adapt(*self.upload(batch.means[0][..., : batch.dim]))
            weights, biases = self.runner.classifier(centres)
        return weights.cpu().numpy(), biases.cpu().numpy()

    def block_size(self, shape: Shape, dim: int) -> int:
        return 1280 // shape.max_ways
