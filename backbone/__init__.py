"""Stage one: image sources, augmentation, networks, training recipes and extraction."""

from typing import Any


def embed(images: Any, backbone: Any, **options: Any) -> Any:
    """Unit-length float32 embeddings [n, dim] of paths, PIL images or uint8 arrays.

    `backbone` is timm:NAME, a checkpoint or an `nn.Module`. `options` are those of `RunOptions`,
    such as `image_size`, `device` and `precision`.
    """
    from backbone.embedding import Embedder
    from backbone.hardware import Hardware
    from backbone.networks.loading import load_backbone
    from backbone.options import RunOptions
    from cache.options import build

    run = build(RunOptions, options)
    return Embedder(load_backbone(backbone, run.image_size), Hardware.alone(run)).embed(images)
