"""What every recipe is: the network, whatever is learned beside it, and a loss."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from backbone.hardware import Hardware
from backbone.networks.model import Backbone
from backbone.options import TrainOptions
from backbone.training.plans import Plan
from cache.tensors import Tensors

FIRST_SCALE = 10.0  # of logits that are made from unit-length embeddings

HeadMaker = Callable[[int, int], nn.Module]  # from the embedding's width and the training ways


@dataclass(frozen=True)
class Ingredients:
    backbone: Backbone
    classes: int
    plan: Plan
    options: TrainOptions
    hardware: Hardware
    teacher: Backbone | None = None
    make_head: HeadMaker | None = None


class Recipe(nn.Module):
    """`forward(images, labels)` gives the loss of a batch.

    Images are normalised, [n, 3, size, size]. Labels are [n], or for a recipe that samples
    episodes [episodes, n / episodes]: the support class by class, then the shuffled queries.
    """

    def __init__(self, given: Ingredients) -> None:
        super().__init__()
        self.network, self.layout = given.backbone.network, given.backbone.layout()
        self.plan, self.options, self.hardware = given.plan, given.options, given.hardware

    def embed(self, images: Tensor, network: nn.Module | None = None) -> Tensor:
        """float32 features. Only the network runs in lower precision."""
        network = self.network if network is None else network
        with self.hardware.autocast():
            return network(images.contiguous(memory_format=self.layout)).float()

    def ways_of(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each episode's classes [episodes, ways], and `labels` as positions among those."""
        classes = labels[:, : self.plan.ways * self.plan.shots : self.plan.shots]
        return classes, (labels[:, :, None] == classes[:, None, :]).int().argmax(2)

    def extras(self) -> Tensors:
        """What stage two needs of the tensors beside the network."""
        return {}
