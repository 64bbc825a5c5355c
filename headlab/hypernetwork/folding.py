"""Equation 1 for one layer and one attention head, with neighbouring linear maps multiplied out.

Up to LayerNorm's divisor, queries, keys and values are affine in p. So attention runs on the d + 1
numbers of p and not on the t of a token: W1, Q and K become one matrix, and W1, V and O another.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from headlab.hypernetwork.network import Generator
from headlab.metatraining.layers import linear


class FoldedGenerator(nn.Module):
    """The same function as `generator`, for inference on the device where it is made.

    It computes P_hat - P, so that a low `dtype` rounds only what training has changed.
    """

    @torch.no_grad()
    def __init__(self, generator: Generator, dtype: torch.dtype) -> None:
        super().__init__()
        layer: Any = generator.body[0]
        attention, self.eps, self.dtype = layer.self_attn, layer.norm1.eps, dtype
        enter, leave = generator.root * generator.w1, generator.w2 / generator.root
        centred = enter - enter.mean(0)  # tokens feed only LayerNorms, which remove their mean
        maps, offsets = _after_norm(layer.norm1, attention.in_proj_weight, attention.in_proj_bias)
        query, key, value = linear(maps, centred.T).chunk(3)
        query_offset, _, value_offset = offsets.chunk(3)  # the softmax cancels the keys' offset
        key = key / math.sqrt(len(key))
        tell, told = linear(attention.out_proj.weight, value.T), attention.out_proj(value_offset)
        drift = linear(leave, enter.T) - torch.eye(len(leave), device=leave.device)
        outputs = drift, linear(leave, tell.T), linear(leave, layer.linear2.weight.T)
        steps = (
            (centred,),
            (linear(key.T, query.T), query_offset @ key),
            (tell, told),
            _after_norm(layer.norm2, layer.linear1.weight, layer.linear1.bias),
            (torch.cat(outputs, 1), leave @ (told + layer.linear2.bias)),
        )
        self.enter, self.ask, self.tell, self.widen, self.leave = (
            [part.to(dtype) for part in step] for step in steps
        )

    def forward(self, p: Tensor) -> Tensor:
        rounded = p.to(self.dtype)
        tokens = linear(rounded, *self.enter)
        width = tokens.shape[2]
        u = p * (tokens.norm(dim=2, keepdim=True).float().square() / width + self.eps).rsqrt()
        attention = (linear(u.to(self.dtype), *self.ask).float() @ u.mT).softmax(2)
        heard = (attention @ u).to(self.dtype)
        tokens += linear(heard, *self.tell)
        hidden = linear(functional.layer_norm(tokens, [width], eps=self.eps), *self.widen).relu_()
        return p + linear(torch.cat([rounded, heard, hidden], 2), *self.leave)


def _after_norm(norm: nn.LayerNorm, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A linear layer with the gains and offsets of the LayerNorm before it taken in."""
    return weight * norm.weight, weight @ norm.bias + bias
