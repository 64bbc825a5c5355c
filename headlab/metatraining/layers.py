"""The two ends that our networks share: class means go in, and a linear classifier comes out."""

import torch
from torch import Tensor
from torch.nn import functional


def class_means(rows: Tensor, labels: Tensor) -> Tensor:
    """[B, ways, d], from `rows` [B, S, d] and `labels` [B, S], in whole precision."""
    members = functional.one_hot(labels).mT.to(rows.dtype)
    with torch.autocast(rows.device.type, enabled=False):
        return members @ rows / members.sum(2, keepdim=True)


def classify(query: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Logits [..., Q, ways]. bfloat16 would round the gaps between classes away."""
    with torch.autocast(query.device.type, enabled=False):
        return query @ weights.mT + biases[..., None, :]
