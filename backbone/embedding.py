"""Images to embeddings, through a copy of the network that is arranged for speed."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.fx.experimental.optimization import fuse

from backbone.augmentation import Viewer
from backbone.data.decoding import Picture, as_picture
from backbone.data.parallel import decode_batches, describe_failures
from backbone.hardware import Hardware
from backbone.networks.model import Backbone
from backbone.options import RunOptions
from cache.errors import HeadlabError
from cache.layout import normalise

# The most images and pixels in a batch: near a CPU's cache, and enough to keep a GPU busy.
CPU_BATCH, GPU_BATCH = (64, 1 << 19), (2048, 1 << 22)


class Embedder:
    """Embeds with a backbone, which it leaves unchanged. Keep one for repeated calls."""

    def __init__(
        self,
        backbone: Backbone,
        hardware: Hardware | None = None,
        viewer: Viewer | None = None,
        compiled: bool = False,
    ) -> None:
        self.hardware = hardware or Hardware.alone(RunOptions())
        self.viewer = (viewer or Viewer(backbone.preprocessing)).to(self.hardware.device)
        self.dim, self.layout = backbone.dim, backbone.layout()
        network: Any = _for_inference(backbone, self.hardware.dtype)
        network.to(self.hardware.device, memory_format=self.layout)
        self.network = self.hardware.compiled(network) if compiled else network
        images, pixels = GPU_BATCH if self.hardware.on_gpu else CPU_BATCH
        self.batch_size = max(1, min(images, pixels // self.viewer.size**2))

    def embed(self, images: Sequence[Picture | Image.Image] | np.ndarray) -> np.ndarray:
        """Unit-length float32 [n, dim] for paths, PIL images or uint8 arrays [height, width, 3]."""
        # Read as a sequence, one colour image would pass for a stack of narrow grey ones.
        lone = isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[2] <= 4
        if lone or isinstance(images, str | os.PathLike | Image.Image):
            raise HeadlabError("Expected several images, but got one. Put it in a list.")
        pictures = [as_picture(image) for image in images]
        raw = np.empty((len(pictures), self.dim), np.float32)
        failures: dict[int, str] = {}
        for rows, pixels, failed in decode_batches(pictures, self.viewer.source):
            failures |= failed
            if not failures:
                raw[rows] = self.embed_pixels(pixels)
        if failures:
            named = {f"{row} ({str(pictures[row])[:200]})": why for row, why in failures.items()}
            raise HeadlabError(f"Cannot read these images:{describe_failures(named)}")
        return normalise(raw, "The network's output")[0] if pictures else raw

    def embed_pixels(
        self,
        pixels: np.ndarray,
        draws: np.ndarray | None = None,
        done: Callable[[int], object] = lambda images: None,
    ) -> np.ndarray:
        """Raw float32 [n, dim] for pixels decoded to `viewer.source`; `draws` augment them."""
        hardware = self.hardware
        with torch.inference_mode(), hardware.working():
            raw = torch.empty(len(pixels), self.dim, device=hardware.device)
            for start in range(0, len(pixels), self.batch_size):
                rows = slice(start, start + self.batch_size)
                chosen = None if draws is None else hardware.upload(draws[rows])
                images = self.viewer(hardware.upload(pixels[rows]), chosen)
                with hardware.autocast():
                    raw[rows] = self.network(images.contiguous(memory_format=self.layout))
                done(len(images))
            return raw.cpu().numpy()


def _for_inference(backbone: Backbone, dtype: torch.dtype) -> nn.Module:
    """A copy with BatchNorm folded away and the weights already in the working precision."""
    network = copy.deepcopy(backbone.network).eval()
    if any(type(layer) is nn.BatchNorm2d for layer in network.modules()):
        with suppress(Exception):  # what cannot be traced runs as it is
            folded = fuse(network)
            # Folding is wrong for a convolution that is used twice, for one.
            network = folded if backbone.agrees_with(folded) else network
    for layer in network.modules():
        if type(layer) in (nn.Conv2d, nn.Linear):
            layer.to(dtype)
    return network
