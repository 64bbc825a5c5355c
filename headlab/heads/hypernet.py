"""A transformer reads the class means and writes a linear classifier for them.

From "Revisiting Linear Decision Boundaries for Few-Shot Learning with Transformer Hypernetworks".
"""

import copy
from functools import cached_property
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from cache.draws.sampler import Shape
from cache.errors import HeadlabError
from cache.options import option, option_as_in
from headlab.episodes.batch import Batch
from headlab.hypernetwork.bodies import Body, make_layer
from headlab.hypernetwork.folding import FoldedGenerator
from headlab.hypernetwork.network import Generator, Hypernetwork
from headlab.hypernetwork.refining import descend
from headlab.metatraining.generating import MEANS_AT_ONCE, GeneratingHead
from headlab.metatraining.head import LearnedHead, Optimizer, Schedule
from headlab.metatraining.tasks import Tasks


class Hypernet(GeneratingHead):
    """The transformer hypernetwork, with a learned logit scale and a short schedule."""

    name = "hypernet"
    scoring_options = ("lr_steps", "lr_C")

    width: int | None = option(
        None, "The tokens' width, t [by the head; over the features'].", least=2, most=16_384
    )
    body: Body = option("transformer", "transformer, linear, conv1d, bilstm or gnn.")
    layers: int = option(1, "Layers of the body.", least=1, most=32)
    attention_heads: int = option(1, "The transformer's attention heads.", least=1, most=64)
    mlp_ratio: int = option(1, "The transformer's MLP width, over t.", least=1, most=16)
    residual: bool = option(False, "Give the other bodies a residual path.")
    start: Literal["orthogonal", "xavier"] = option("orthogonal", "How W1 and W2 start.")
    constrain: bool = option(True, "Give W unit length, and keep b between 0 and 1.")
    outlier_weight: float = option(0.2, "Weight of outlier exposure; 0 is none.", least=0)
    scale: float = option(10.0, "The logits' scale.", least=1e-3, most=1e3)
    learn_scale: bool = option(True, "Learn the scale, from that start.")
    lr_steps: int = option(0, "Steps of logistic regression from the output.", least=0, most=10**5)
    lr_C: float = option(1.0, "That regression's C.", least=1e-6, most=1e6)
    steps: int = option_as_in(LearnedHead, "steps", 600)
    learning_rate: float = option_as_in(LearnedHead, "learning_rate", 3e-4)
    augment: bool = option_as_in(LearnedHead, "augment", False)
    validations: int = option_as_in(LearnedHead, "validations", 6)

    def __post_init__(self) -> None:
        super().__post_init__()
        parts = {"transformer": self.attention_heads, "bilstm": 2}.get(self.body, 1)
        if (self.width or 0) % parts:
            raise HeadlabError(f"This {self.body} needs a width that {parts} divides.")
        vars(self)["fixed_ways"] = self.body == "conv1d"
        vars(self)["class_order_dependent"] = self.body in ("conv1d", "bilstm")

    def usual_width(self) -> int:
        return 0

    def new_network(self, dim: int, classes: int) -> nn.Module:
        # Under d + 1, equation 1 cannot start as the identity.
        unit = np.lcm(32, self.attention_heads).item()
        width = self.width or -(-max(self.usual_width(), dim + 1) // unit) * unit
        sizes = width, self.training_shape().ways, self.attention_heads, self.mlp_ratio
        layers = [make_layer(self.body, *sizes, self.residual) for _ in range(self.layers)]
        generator = Generator(dim, width, nn.Sequential(*layers), self.start == "orthogonal")
        return Hypernetwork(generator, self.constrain, self.scale, self.learn_scale)

    def loss(self, network: Any, tasks: Tasks) -> Tensor:
        return network.loss(tasks.means, tasks.query, tasks.query_labels, self.outlier_weight)

    @cached_property
    def runner(self) -> Any:
        network = super().runner
        if (self.body, self.layers, self.attention_heads) != ("transformer", 1, 1):
            return network
        folded = FoldedGenerator(network.generator, self.dtype)
        return copy.deepcopy(network, memo={id(network.generator): folded})

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        generated = super().weights(batch)
        return descend(batch, *generated, self.lr_steps, self.lr_C) if self.lr_steps else generated

    def block_size(self, shape: Shape, dim: int) -> int:
        tokens = shape.max_ways ** (2 if self.body == "gnn" else 1)
        return MEANS_AT_ONCE // max(tokens, shape.supports // 8 if self.lr_steps else 0)


class PaperHypernet(Hypernet):
    """The transformer hypernetwork as its paper trains it: no logit scale, 10,000 steps of SGD."""

    name = "hypernet-paper"

    steps: int = option_as_in(LearnedHead, "steps", 10_000)
    optimizer: Optimizer = option_as_in(LearnedHead, "optimizer", "sgd")
    learning_rate: float = option_as_in(LearnedHead, "learning_rate", 0.1)
    schedule: Schedule = option_as_in(LearnedHead, "schedule", "halving")
    weight_decay: float = option_as_in(LearnedHead, "weight_decay", 5e-4)
    augment: bool = option_as_in(LearnedHead, "augment", True)
    validations: int = option_as_in(LearnedHead, "validations", 20)
    mlp_ratio: int = option_as_in(Hypernet, "mlp_ratio", 4)
    outlier_weight: float = option_as_in(Hypernet, "outlier_weight", 0.5)
    scale: float = option_as_in(Hypernet, "scale", 1.0)
    learn_scale: bool = option_as_in(Hypernet, "learn_scale", False)

    def usual_width(self) -> int:
        return 1024 if self.training_shape().max_shots == 1 else 2048
