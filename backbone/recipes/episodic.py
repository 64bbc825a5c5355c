"""Training end to end through a differentiable head, on unit-length embeddings as in a store.

A head has `forward(support [B, S, d], labels [B, S], query [B, Q, d]) -> logits [B, Q, ways]`.
Its `auxiliary_loss(support, labels, query, query_labels)`, if it has one, is added as it is.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from backbone.recipes.base import FIRST_SCALE, Ingredients, Recipe
from cache.tensors import Tensors, prefixed


class ProtoNet(nn.Module):
    """Snell et al. (2017): minus the squared distance to a class's mean, times a learned scale."""

    def __init__(self, ways: int) -> None:
        super().__init__()
        self.ways = ways  # in training, where reading them from the labels would make a GPU wait
        self.log_scale = nn.Parameter(torch.tensor(math.log(FIRST_SCALE)))

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        ways = self.ways if self.training else int(labels.max()) + 1
        members = (labels[:, None, :] == torch.arange(ways, device=labels.device)[:, None]).float()
        means = members @ support / members.sum(2, keepdim=True)  # [B, ways, d]
        # The query's own length is the same for every class, so it is left out.
        return self.log_scale.exp() * (2 * query @ means.mT - means.square().sum(2)[:, None])


class Episodic(Recipe):
    def __init__(self, given: Ingredients) -> None:
        super().__init__(given)
        make, ways = given.make_head, self.plan.ways
        self.head = make(given.backbone.dim, ways) if make else ProtoNet(ways)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        sizes = [self.plan.ways * self.plan.shots, self.plan.ways * self.plan.queries]
        unit = functional.normalize(self.embed(images), dim=1).unflatten(0, labels.shape)
        support, query = unit.split(sizes, dim=1)
        support_labels, query_labels = self.ways_of(labels)[1].split(sizes, dim=1)
        logits = self.head(support, support_labels, query)
        loss = functional.cross_entropy(logits.flatten(0, 1), query_labels.flatten())
        if auxiliary := getattr(self.head, "auxiliary_loss", None):
            loss = loss + auxiliary(support, support_labels, query, query_labels)
        return loss

    def extras(self) -> Tensors:
        return prefixed("head.", self.head.state_dict())
