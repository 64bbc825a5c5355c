"""Equation 1 for one layer and one attention head, with neighbouring linear maps multiplied out.

Up to each LayerNorm's divisor, all that comes before the ReLU is linear in a class's own p and in
the mixture of the others' that it attends to. So no token of width t is ever formed.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from headlab.hypernetwork.network import Generator


class FoldedGenerator(nn.Module):
    """The same function as `generator`, for inference. It stays on the device where it was made."""

    @torch.no_grad()
    def __init__(self, generator: Generator) -> None:
        super().__init__()
        [layer] = generator.body
        attention, self.eps = layer.self_attn, layer.norm1.eps
        enter, leave = generator.root * generator.w1, generator.w2 / generator.root
        self.width = len(enter)

        # Queries, keys and values are affine in u = p / deviation.
        centred = enter - enter.mean(0)
        maps, offsets = _after_norm(layer.norm1, attention.in_proj_weight, attention.in_proj_bias)
        query, key, value = _linear(maps, centred.T).chunk(3)
        query_offset, _, value_offset = offsets.chunk(3)  # the softmax cancels the keys' offset
        variance = _linear(centred.T, centred.T) / self.width
        self.forms = torch.cat([variance, _linear(key.T, query.T) / math.sqrt(self.width)])
        self.key_appeal = query_offset @ key / math.sqrt(self.width)

        # The token after attention is `stream` times [p; mixed u; 1].
        out = attention.out_proj
        stream = torch.cat([enter, _linear(out.weight, value.T), out(value_offset)[:, None]], 1)
        basis, coordinates = torch.linalg.qr(stream - stream.mean(0))
        self.middle = torch.cat([_linear(leave, stream.T), coordinates])
        widen, self.widen_offset = _after_norm(layer.norm2, *layer.linear1.parameters())
        self.widen = _linear(widen, basis.T)
        self.narrow = _linear(leave, layer.linear2.weight.T)
        self.narrow_offset = leave @ layer.linear2.bias

    def forward(self, p: Tensor) -> Tensor:
        spread, asking = _linear(p, self.forms).chunk(2, dim=2)
        inverse_deviation = (torch.linalg.vecdot(spread, p).clamp_min(0) + self.eps).rsqrt()[
            ..., None
        ]
        u = p * inverse_deviation
        attention = ((asking * inverse_deviation + self.key_appeal) @ u.mT).softmax(2)
        both = _linear(torch.cat([p, attention @ u, torch.ones_like(p[..., :1])], 2), self.middle)
        skipped, token = both[..., : p.shape[2]], both[..., p.shape[2] :]
        variance = token.norm(dim=2, keepdim=True).square() / self.width
        hidden = functional.linear(
            _fast_layout(token * (variance + self.eps).rsqrt()), self.widen, self.widen_offset
        )
        return (
            skipped + functional.linear(hidden.relu_(), self.narrow, self.narrow_offset).to_dense()
        )


def _after_norm(norm: nn.LayerNorm, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A linear layer with the gains and offsets of the LayerNorm before it taken in."""
    return weight * norm.weight, weight @ norm.bias + bias


def _fast_layout(rows: Tensor) -> Tensor:
    """oneDNN's layout on a CPU: on AMD, it multiplies float32 over twice as fast as torch does."""
    return (
        rows.contiguous().to_mkldnn()
        if rows.is_cpu and torch.backends.mkldnn.is_available()
        else rows
    )


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(_fast_layout(rows), weight.contiguous()).to_dense()
