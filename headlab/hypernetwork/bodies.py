"""What stands for T in equation 1. Each body maps tokens [B, N, t] to tokens [B, N, t]."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Body = Literal["transformer", "linear", "conv1d", "bilstm", "gnn"]
EDGE_WIDTH = 96


class Transformer(nn.TransformerEncoderLayer):
    """A pre-LayerNorm encoder layer that starts as the identity, with both branches at zero."""

    def __init__(self, width: int, heads: int, mlp_ratio: int) -> None:
        super().__init__(width, heads, mlp_ratio * width, dropout=0)
        for parameter in (*self.self_attn.out_proj.parameters(), *self.linear2.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        """With so few tokens, torch's own layer spends longer arranging than multiplying."""
        layer = self.self_attn
        projected = functional.linear(self.norm1(tokens), layer.in_proj_weight, layer.in_proj_bias)
        parts = projected.to(tokens.dtype).unflatten(2, (3, layer.num_heads, -1))
        with torch.autocast(tokens.device.type, enabled=False):  # too small to gain from bfloat16
            heard = functional.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4))
        tokens = tokens + layer.out_proj(heard.transpose(1, 2).flatten(2))
        return tokens + self.linear2(self.linear1(self.norm2(tokens)).relu())


class BiLstm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lstm(tokens)[0]


class Gnn(nn.Module):
    """Garcia and Bruna (2017): each class hears the others, over edges scored on |x_i - x_j|."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge = nn.Sequential(
            nn.Linear(width, EDGE_WIDTH), nn.LeakyReLU(), nn.Linear(EDGE_WIDTH, 1)
        )
        self.node = nn.Linear(2 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        edges = self.edge((tokens[:, :, None] - tokens[:, None]).abs()).squeeze(3)  # [B, N, N]
        itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
        neighbours = edges.masked_fill(itself, -torch.inf).softmax(2) @ tokens
        return self.node(torch.cat([tokens, neighbours], 2))


class Residual(nn.Module):
    """A body as a branch beside the identity, behind gains that start at zero."""

    def __init__(self, branch: nn.Module, width: int) -> None:
        super().__init__()
        self.branch, self.gains = branch, nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.gains * self.branch(tokens)


def make_layer(
    body: Body, width: int, ways: int, heads: int, mlp_ratio: int, residual: bool
) -> nn.Module:
    if body == "transformer":
        return Transformer(width, heads, mlp_ratio)
    makers: dict[str, Callable[[], nn.Module]] = {
        "linear": lambda: nn.Linear(width, width, bias=False),
        "conv1d": lambda: nn.Conv1d(ways, ways, 1),
        "bilstm": lambda: BiLstm(width),
        "gnn": lambda: Gnn(width),
    }
    return Residual(makers[body](), width) if residual else makers[body]()
