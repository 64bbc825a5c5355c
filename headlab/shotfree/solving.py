"""Equations 10 to 12 of Shot-Free, for a batch of episodes.

Gradients never leave the span of the support, so all work is done in a basis of it: r <= S numbers
a row, whatever the features' width. Outside that span the metric stays the identity.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from cache.errors import HeadlabError
from headlab.metatraining.layers import class_means, members

Fit = Literal["means", "identities", "metric"]
TOLERANCE, MOST_STEPS, STEPS_UNWATCHED = 1e-4, 20_000, 10
LEAST_LOG_CHANCE = -70.0  # keeps float32 from underflowing
METRIC_STEPS = 5


@dataclass(frozen=True)
class Classes:
    """What is learned from a support, in its basis."""

    identities: Tensor  # [B, ways, r], of unit length
    metric: Tensor | None = None  # [B, r, r]

    def cosines(self, query: Tensor) -> Tensor:
        """[B, Q, ways], for the coordinates [B, Q, r] of unit-length queries."""
        if self.metric is None:
            return query @ self.identities.mT
        moved = query @ self.metric.mT
        outside = (1 - query.square().sum(2, keepdim=True)).clamp_min(0)
        return moved @ self.identities.mT * (moved.square().sum(2, keepdim=True) + outside).rsqrt()


def span(support: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis [B, d, r] for `support` [B, S, d], and its coordinates [B, S, r]."""
    basis, coordinates = torch.linalg.qr(support.mT)
    return basis, coordinates.mT.contiguous()


def learn_classes(
    support: Tensor,
    labels: Tensor,
    fit: Fit,
    scale: float,
    adaptation: float,
    metric: Tensor | None = None,
) -> Classes:
    """`fit` names equation 12, 11 or 10. The last goes on from `metric`, where that is given."""
    own = members(labels)  # [B, ways, S]
    z = support if metric is None else _unit(support @ metric.mT)
    identities = _unit(class_means(z, labels, own.shape[1]))
    if fit == "means":
        return Classes(identities)
    identities = _solve_identities(z, own, scale, identities)
    if fit == "identities":
        return Classes(identities)
    if metric is None:
        metric = torch.eye(support.shape[2], device=support.device).expand(len(support), -1, -1)
    # A free metric would collapse each class's few images to a point, so its path is kept short.
    for _ in range(METRIC_STEPS):
        metric = metric + adaptation / METRIC_STEPS * _downhill(
            support, own, scale, identities, metric
        )
        z = _unit(support @ metric.mT)
        identities = _solve_identities(z, own, scale, identities)
    return Classes(identities, metric)


def _solve_identities(z: Tensor, own: Tensor, scale: float, start: Tensor) -> Tensor:
    """Equation 11 on the sphere, by Nesterov's method, restarted where momentum leads uphill."""
    solution, unsolved = start.clone(), torch.arange(len(z), device=z.device)
    identities, ahead, age = start, start, z.new_zeros(len(z), 1, 1)
    for step in range(1, MOST_STEPS + 1):
        pull = _pull(z, own, scale, ahead)
        moved = _unit(ahead + pull / (2 * scale))
        change = moved - identities
        age = (age + 1) * ((pull * change).sum((1, 2), keepdim=True) > 0)
        identities, ahead = moved, _unit(moved + age / (age + 3) * change)
        if step % STEPS_UNWATCHED == 0:
            solution[unsolved] = identities
            going = pull.norm(dim=2).amax(1) > TOLERANCE
            if not going.any():
                return solution
            state = unsolved, z, own, identities, ahead, age
            unsolved, z, own, identities, ahead, age = (part[going] for part in state)
    raise HeadlabError("The class identities did not converge. Use fit=means.")


def _errors(z: Tensor, own: Tensor, scale: float, identities: Tensor) -> Tensor:
    """Label less chance, [B, ways, S]. 1 - p would round to 0, so it is summed from the others."""
    log_p = (scale * identities @ z.mT).log_softmax(1)
    wrong = log_p.clamp_min(LEAST_LOG_CHANCE).exp().masked_fill(own, 0)
    return own * wrong.sum(1, keepdim=True) - wrong


def _pull(z: Tensor, own: Tensor, scale: float, identities: Tensor) -> Tensor:
    """Each identity's descent on the sphere, over its errors' sum, which bounds the curvature."""
    errors = _errors(z, own, scale, identities)
    return _across(errors / errors.abs().sum(2, keepdim=True) @ z, identities)


def _downhill(
    support: Tensor, own: Tensor, scale: float, identities: Tensor, metric: Tensor
) -> Tensor:
    """The metric's direction of steepest descent, of unit Frobenius norm."""
    moved = support @ metric.mT
    lengths = moved.norm(dim=2, keepdim=True)
    errors = _errors(moved / lengths, own, scale, identities)
    errors = errors / errors.amax((1, 2), keepdim=True)
    descent = (_across(errors.mT @ identities, moved / lengths) / lengths).mT @ support
    return descent / descent.norm(dim=(1, 2), keepdim=True).clamp_min(1e-4)


def _across(rows: Tensor, directions: Tensor) -> Tensor:
    return rows - (rows * directions).sum(2, keepdim=True) * directions


def _unit(rows: Tensor) -> Tensor:
    return functional.normalize(rows, dim=2)
