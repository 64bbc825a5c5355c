"""Equations 1 to 3 of the hypernetwork paper, and its loss.

The paper's P is (d + 1) x N. Here classes are rows, behind an episode axis: [B, N, d + 1].
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from headlab.metatraining.layers import classify, linear, members


class Generator(nn.Module):
    """Equation 1: P_hat = W2 T(sqrt(d) W1 P) / sqrt(d)."""

    def __init__(self, dim: int, width: int, body: nn.Sequential, orthogonal: bool) -> None:
        super().__init__()
        self.root, self.body = math.sqrt(dim), body
        start = nn.init.orthogonal_ if orthogonal else nn.init.xavier_uniform_
        w1 = start(torch.empty(width, dim + 1))
        w2 = w1.T.contiguous() if orthogonal else start(torch.empty(dim + 1, width))
        self.w1, self.w2 = nn.Parameter(w1), nn.Parameter(w2)

    def forward(self, p: Tensor) -> Tensor:
        tokens = functional.linear(self.root * p, self.w1).to(p.dtype)  # [B, N, t]
        return functional.linear(self.body(tokens), self.w2).to(p.dtype) / self.root


class Hypernetwork(nn.Module):
    def __init__(
        self, generator: nn.Module, constrain: bool, scale: float, learn_scale: bool
    ) -> None:
        super().__init__()
        self.generator, self.constrain = generator, constrain
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)), requires_grad=learn_scale)

    def classifier(self, means: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [B, N, d] and biases [B, N] to add, from the class means [B, N, d]."""
        lengths = means.norm(dim=2, keepdim=True)
        p_hat = self.generator(torch.cat([means / lengths.clamp_min(1e-12), lengths - 1], 2))
        w, b = p_hat[..., :-1], p_hat[..., -1]  # equation 2
        if self.constrain:
            w, b = functional.normalize(w, dim=2), b.sigmoid()  # equation 3
        scale = self.log_scale.exp()
        return scale * w, -scale * b

    def loss(self, means: Tensor, query: Tensor, answers: Tensor, outlier_weight: float) -> Tensor:
        """Cross-entropy on each task's queries, and to the uniform label on the other tasks'."""
        weights, biases = self.classifier(means)
        tasks, ways = biases.shape
        if tasks == 1 or not outlier_weight:
            return functional.cross_entropy(classify(query, weights, biases).mT, answers)
        with torch.autocast(query.device.type, enabled=False):
            logits = linear(weights.flatten(0, 1), query.flatten(0, 1)) + biases.view(-1, 1)
        # Each logit's share of the loss: [classifier's task, N, query's task, Q].
        outliers = (tasks - 1) * answers.numel() * ways
        shares = logits.new_full((tasks, ways, *answers.shape), outlier_weight / outliers)
        own = members(answers, ways) / answers.numel()
        shares.diagonal(dim1=0, dim2=2).copy_(own.permute(1, 2, 0))
        return -(shares * logits.view_as(shares).log_softmax(1)).sum()
