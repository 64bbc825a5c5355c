"""Our architectures by name, and the blueprint from which any saved network is built again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from backbone.networks.resnet import ResNet
from cache.errors import unknown

WIDE, NARROW = (64, 160, 320, 640), (64, 128, 256, 512)
TIMM = "timm:"


def conv4(size: int) -> nn.Module:
    """Four times convolution, BatchNorm, ReLU and max-pool; pooling first is equal and cheaper."""
    layers: list[nn.Module] = []
    for inputs in (3, 64, 64, 64):
        convolution = nn.Conv2d(inputs, 64, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(64), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten())


# Each takes the side of its input.
ARCHITECTURES: dict[str, Callable[[int], nn.Module]] = {
    "conv4": conv4,
    "resnet12": partial(ResNet, WIDE, (1, 1, 1, 1)),
    "resnet12-narrow": partial(ResNet, NARROW, (1, 1, 1, 1)),
    "resnet18": partial(ResNet, WIDE, (1, 1, 2, 2)),
}


@dataclass(frozen=True)
class Blueprint:
    """A network without its weights."""

    architecture: str | None  # ours, or timm:NAME; None for a user's own module
    size: int
    lifts: tuple[tuple[int, int], ...] = ()  # linear maps after it, as (inputs, outputs)

    def build(self, module: nn.Module | None = None) -> nn.Module:
        """The network with fresh weights, around `module` if it is a user's own."""
        if module is not None:
            network = module
        elif self.architecture in ARCHITECTURES:
            network = ARCHITECTURES[self.architecture](self.size)
        elif self.architecture and self.architecture.startswith(TIMM):
            from backbone.networks.pretrained import create

            network = create(self.architecture.removeprefix(TIMM), self.size, pretrained=False)
        else:
            raise unknown("architecture", str(self.architecture), ARCHITECTURES)
        for inputs, outputs in self.lifts:
            network = lifted(network, inputs, outputs)
        return network


def lifted(network: nn.Module, inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(network, nn.Linear(inputs, outputs, bias=False))
