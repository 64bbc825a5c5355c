"""What our networks share: class means go in, and a linear classifier comes out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional


def members(labels: Tensor, ways: int | None = None) -> Tensor:
    """bool [B, ways, S]. Without `ways` it reads the labels, which makes a GPU wait."""
    return (
        labels[:, None]
        == torch.arange(ways or int(labels.max()) + 1, device=labels.device)[:, None]
    )


def class_means(rows: Tensor, labels: Tensor, ways: int | None = None) -> Tensor:
    """[B, ways, d], from `rows` [B, S, d] and `labels` [B, S], in whole precision."""
    counted = members(labels, ways).to(rows.dtype)
    with torch.autocast(rows.device.type, enabled=False):
        return counted @ rows / counted.sum(2, keepdim=True)


def for_each_class(
    summarise: Callable[[Tensor], Tensor], rows: Tensor, sizes: Sequence[int]
) -> Tensor:
    """[B, ways, d], from `rows` in class order. `summarise` maps [..., n, d] to [..., d]."""
    if len(set(sizes)) == 1:
        return summarise(rows.unflatten(1, (len(sizes), -1)))
    return torch.stack([summarise(part) for part in rows.split(list(sizes), 1)], 1)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A CPU's float32 goes to oneDNN, which on AMD is over twice as fast as torch's choice."""
    whole = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if whole and weight.is_cpu and torch.backends.mkldnn.is_available():
        rows = rows.contiguous().to_mkldnn()
        return functional.linear(rows, weight.contiguous(), bias).to_dense()
    return functional.linear(rows, weight, bias)


def classify(query: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Logits [..., Q, ways]. bfloat16 would round the gaps between classes away."""
    with torch.autocast(query.device.type, enabled=False):
        return query @ weights.mT + biases[..., None, :]
