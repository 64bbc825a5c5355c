"""From uint8 pixels to a network's input: a whole batch at once, with a draw for each image.

Cropping, resizing and flipping are two matrix products an image, one for rows and one for columns.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from backbone.data.decoding import Geometry
from backbone.data.imageset import ImageSet
from backbone.networks.model import Preprocessing
from backbone.options import AugmentationName
from cache.errors import HeadlabError

DRAWS = 11  # uniform numbers that decide one view
JITTER = 0.4
SMALLEST_AREA, WIDEST_ASPECT = 0.5, 4 / 3
BRIGHTNESS, CONTRAST, SATURATION = range(3)
# Part of every fingerprint, so change it whenever the same draws would give another view.
AUGMENTATION_RULES = f"jitter {JITTER}; area from {SMALLEST_AREA}; version 1"


def choose_augmentation(
    asked: AugmentationName | None, data: ImageSet, preprocessing: Preprocessing
) -> AugmentationName:
    if not data.characters:
        return asked or preprocessing.augmentation
    if asked not in (None, "none", "shift"):
        raise HeadlabError(
            f"Augmentation {asked} flips images, which changes a character's class. Use shift."
        )
    return asked or "shift"


class Variation(NamedTuple):
    """How each image of a batch is changed."""

    corner: Tensor  # [n, 2]: the crop's top and left, in whole pixels
    extent: Tensor  # [n, 2]: its height and width
    flip: Tensor  # bool [n]
    factors: Tensor  # [n, 3]: of brightness, contrast and saturation
    order: Tensor  # int [n, 3]: in which those are applied


class Viewer(nn.Module):
    """Makes views of pixels that were decoded to `self.source`.

    Images that all have the small `side` stay that small until they are on the device.
    """

    mean: Tensor
    deviation: Tensor
    grey: Tensor
    enlarging: Tensor | None

    def __init__(
        self, preprocessing: Preprocessing, augmentation: str = "none", side: int | None = None
    ) -> None:
        super().__init__()
        geometry = self.source = preprocessing.geometry
        self.augmentation, self.size = augmentation, geometry.size
        self.cubic = geometry.interpolation == "bicubic"
        enlarging = None
        if side and side < self.size and geometry.interpolation in ("bilinear", "bicubic"):
            self.source, scale = Geometry(side), side / geometry.short_side
            start = torch.tensor([round((geometry.short_side - self.size) / 2) * scale])
            extent = torch.tensor([self.size * scale])
            enlarging = resampling(start, extent, side, self.size, self.cubic, within=False)
        self.register_buffer("enlarging", enlarging)
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(3, 1, 1))
        self.register_buffer("deviation", torch.tensor(preprocessing.deviation).view(3, 1, 1))
        self.register_buffer("grey", torch.tensor([0.2989, 0.587, 0.114]).view(3, 1, 1))

    @property
    def padding(self) -> int:
        """How far a shift goes: 2 px for characters of 28, 4 for photos of 32, and 8 for 84."""
        if self.augmentation == "shift":
            return max(1, self.size // 12)
        return max(self.size // 10, min(4, self.size // 8))

    def forward(self, pixels: Tensor, draws: Tensor | None = None) -> Tensor:
        """float32 [n, 3, size, size] from uint8 [n, side, side, 3]; clean without `draws`."""
        planar = torch.contiguous_format
        images = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=planar).div_(255)
        if draws is None or self.augmentation == "none":
            images = self._enlarge(images)
        else:
            images = self._vary(images, self.variation(draws))
        return images.sub_(self.mean).div_(self.deviation)

    def variation(self, draws: Tensor) -> Variation:
        """What `draws` [n, DRAWS], uniform in [0, 1), stand for."""
        place, shape, flip, factors, order = draws.split([2, 2, 1, 3, 3], dim=1)
        if self.augmentation == "resized-crop":
            area = SMALLEST_AREA + (1 - SMALLEST_AREA) * shape[:, 0]
            aspect = torch.exp((2 * shape[:, 1] - 1) * math.log(WIDEST_ASPECT))
            sides = torch.stack([area / aspect, area * aspect], dim=1).sqrt().clamp(max=1)
            extent = (sides * self.source.size).round().clamp(min=1)
            slack = self.source.size - extent
        else:
            extent = torch.full_like(place, self.size)
            slack = torch.full_like(place, 2 * self.padding)
        return Variation(
            corner=torch.minimum((place * (slack + 1)).floor(), slack),
            extent=extent,
            flip=flip[:, 0] < (0 if self.augmentation == "shift" else 0.5),
            factors=1 + JITTER * (2 * factors - 1),
            order=order.argsort(dim=1),
        )

    def _enlarge(self, images: Tensor) -> Tensor:
        if self.enlarging is None:
            return images
        return _resample(images, self.enlarging, self.enlarging)

    def _vary(self, images: Tensor, variation: Variation) -> Tensor:
        if self.augmentation != "resized-crop":
            # Black bars would look like strokes beside a character.
            fill = "replicate" if self.augmentation == "shift" else "constant"
            images = functional.pad(self._enlarge(images), [self.padding] * 4, mode=fill)
        corner, extent = variation.corner.flatten(), variation.extent.flatten()
        weights = resampling(corner, extent, images.shape[-1], self.size, self.cubic)
        rows, columns = weights.unflatten(0, (-1, 2)).unbind(1)
        columns = torch.where(variation.flip[:, None, None], columns.flip(1), columns)
        images = _resample(images, rows, columns)
        if self.augmentation in ("shift-flip-jitter", "resized-crop"):
            images = self._jitter(images, variation)
        return images

    def _jitter(self, images: Tensor, variation: Variation) -> Tensor:
        """Each change blends an image with black, with its mean grey, or with its grey self."""
        factors = variation.factors.gather(1, variation.order)
        for turn in range(3):
            change = variation.order[:, turn, None, None, None]
            factor = factors[:, turn, None, None, None]
            grey = (images * self.grey).sum(1, keepdim=True)
            level = grey.mean((2, 3), keepdim=True) * (change == CONTRAST)
            other = torch.addcmul(level, grey, (change == SATURATION).float()).mul_(1 - factor)
            images = torch.addcmul(other, images, factor).clamp_(0, 1)
        return images


def resampling(
    start: Tensor, extent: Tensor, side: int, size: int, cubic: bool, within: bool = True
) -> Tensor:
    """Weights [n, size, side] that enlarge each span of a line of pixels as Pillow's filters do.

    `within` cuts the span out first, so that no pixel beyond it counts.
    """
    start, extent = start[:, None, None], extent[:, None, None]
    sources = torch.arange(side, device=start.device) + 0.5
    targets = torch.arange(size, device=start.device)[:, None] + 0.5
    distance = (sources - (start + targets * (extent / size))).abs()
    if cubic:
        near = (1.5 * distance - 2.5) * distance**2 + 1
        far = -0.5 * (distance - 1) * (distance - 2).clamp(max=0) ** 2
        weights = torch.where(distance < 1, near, far)
    else:
        weights = (1 - distance).clamp(min=0)
    if within:
        weights = weights * ((sources > start) & (sources < start + extent))
    return weights / weights.sum(2, keepdim=True)


def _resample(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return (rows[:, None] @ (images @ columns[:, None].mT)).clamp_(0, 1)
