"""FEAT (Ye et al., 2020): attention among the class means moves them before they are compared."""

import math
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cache.options import option, option_as_in
from cache.progress import say
from cache.tensors import load_every_tensor, under
from headlab.episodes.features import Features
from headlab.metatraining.generating import GeneratingHead
from headlab.metatraining.head import LearnedHead
from headlab.metatraining.layers import class_means, classify, for_each_class, linear
from headlab.metatraining.tasks import Tasks

TEMPERATURE, AUXILIARY_WEIGHT, DROPOUT = 0.2, 0.1, 0.1


class FeatNetwork(nn.Module):
    """For unit-length features, which it stretches to sqrt(d), the length that LayerNorm gives.

    In training, `ways` says that episodes have that many classes, all of one size. Without it
    they are counted from the labels, which makes a GPU wait.
    """

    temperature: Tensor

    def __init__(
        self,
        dim: int,
        temperature: float = TEMPERATURE,
        auxiliary_weight: float = AUXILIARY_WEIGHT,
        dropout: float = DROPOUT,
        ways: int | None = None,
    ) -> None:
        super().__init__()
        self.root, self.auxiliary_weight, self.ways = math.sqrt(dim), auxiliary_weight, ways
        self.project, self.output = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim)
        self.dropout, self.norm = nn.Dropout(dropout), nn.LayerNorm(dim)
        self.register_buffer("temperature", torch.tensor(temperature))
        for parameter in self.output.parameters():  # training starts from the plain means
            nn.init.zeros_(parameter)

    def adapt(self, members: Tensor) -> Tensor:
        """Sets [..., n, d] after attention."""
        tokens, apply = self.root * members, functional.linear if self.training else linear
        queries, keys, values = apply(tokens, self.project.weight).chunk(3, dim=-1)
        heard = (queries @ keys.mT / self.root).softmax(-1) @ values
        change = self.dropout(apply(heard, self.output.weight, self.output.bias))
        return self.norm(tokens + change) / self.root

    def classifier(self, means: Tensor) -> tuple[Tensor, Tensor]:
        return self._nearest(self.adapt(means))

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        means = class_means(support, labels, self.ways if self.training else None)
        return classify(query, *self.classifier(means))

    def auxiliary_loss(
        self,
        support: Tensor,
        labels: Tensor,
        query: Tensor,
        query_labels: Tensor,
        sizes: Sequence[int] = (),
    ) -> Tensor:
        """Each image should be nearest to the centre of its own class, adapted as a set.

        `sizes` counts each class's support and queries, which all the episodes agree on.
        """
        if not self.auxiliary_weight:
            return support.new_zeros(())
        classes, order = torch.cat([labels, query_labels], 1).sort(dim=1, stable=True)
        episode = torch.arange(len(order), device=order.device)[:, None]
        images = torch.cat([support, query], 1)[episode, order]
        if not sizes and self.ways:
            sizes = [images.shape[1] // self.ways] * self.ways
        sizes = sizes or classes[0].bincount().tolist()
        centres = for_each_class(lambda rows: self.adapt(rows).mean(-2), images, sizes)
        logits = classify(images, *self._nearest(centres))
        return self.auxiliary_weight * functional.cross_entropy(logits.mT, classes)

    def _nearest(self, centres: Tensor) -> tuple[Tensor, Tensor]:
        """Minus a unit-length query's squared distance to each centre, over the temperature."""
        return 2 * centres / self.temperature, -(1 + centres.square().sum(2)) / self.temperature


class Feat(GeneratingHead):
    """FEAT: the nearest class mean, after one layer of attention among the means."""

    name = "feat"

    temperature: float = option(TEMPERATURE, "Divides the squared distances.", least=1e-4)
    auxiliary_weight: float = option(AUXILIARY_WEIGHT, "Weight of the contrastive loss.", least=0)
    dropout: float = option(DROPOUT, "Dropout on the attention's output.", least=0, most=0.95)
    retrain: bool = option(False, "Train afresh, though the backbone was tuned with a FEAT head.")
    steps: int = option_as_in(LearnedHead, "steps", 300)
    augment: bool = option_as_in(LearnedHead, "augment", False)
    validations: int = option_as_in(LearnedHead, "validations", 6)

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

    def loss(self, network: Any, tasks: Tasks) -> Tensor:
        sizes = [shots + tasks.query.shape[1] // len(tasks.shots) for shots in tasks.shots]
        return network.auxiliary_loss(*tasks[:4], sizes) + super().loss(network, tasks)
