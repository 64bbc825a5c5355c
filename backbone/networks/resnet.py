"""The few-shot ResNets: four stages of three-convolution blocks, with no stem.

Tensors are named as in RFS, SKD and FEAT, so that their checkpoints load.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

SLOPE = 0.1
DROP_RATE = 0.1


class DropBlock(nn.Module):
    """Zero square patches of each feature map (Ghiasi et al., 2018). Training sets `strength`."""

    strength: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side
        # A tensor, so that a compiled step sees it change.
        self.register_buffer("strength", torch.zeros(()), persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        if not self.training:
            return maps
        count, channels, height, width = maps.shape
        side = min(self.side, height, width)
        rows, columns = height - side + 1, width - side + 1
        chance = DROP_RATE * self.strength * height * width / (side**2 * rows * columns)
        draws = torch.rand(count, rows, columns, channels, device=maps.device).permute(0, 3, 1, 2)
        corners = functional.pad((draws < chance).float(), [side - 1] * 4)
        kept = 1 - functional.max_pool2d(corners, side, stride=1)
        return maps * (kept / kept.mean().clamp(min=1e-6)).to(maps.dtype)


class Block(nn.Module):
    """A stage's first block widens and halves the maps; later ones keep their shape."""

    def __init__(self, inputs: int, width: int, drop: nn.Module) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn3 = nn.BatchNorm2d(width)
        self.downsample: nn.Module = nn.Identity()
        self.pool: nn.Module = nn.Identity()
        if inputs != width:
            projection = nn.Conv2d(inputs, width, 1, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(width))
            self.pool = nn.MaxPool2d(2)
        self.activate = nn.LeakyReLU(SLOPE, inplace=True)
        self.drop = drop

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.activate(self.bn1(self.conv1(maps)))
        branch = self.activate(self.bn2(self.conv2(branch)))
        total = self.bn3(self.conv3(branch)).add_(self.downsample(maps))
        # The activation is increasing, so pooling first gives the same for a quarter of the work.
        return self.drop(functional.leaky_relu(self.pool(total), SLOPE))


class ResNet(nn.Module):
    def __init__(self, widths: tuple[int, ...], depths: tuple[int, ...], size: int) -> None:
        super().__init__()
        inputs = 3
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True), start=1):
            blocks = []
            for number in range(1, depth + 1):
                patches = stage >= 3 and number == depth
                drop = DropBlock(5 if size >= 80 else 2) if patches else nn.Dropout(DROP_RATE)
                blocks.append(Block(inputs, width, drop))
                inputs = width
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")

    def forward(self, maps: Tensor) -> Tensor:
        for stage in self.children():
            maps = stage(maps)
        return maps.float().mean((2, 3))
