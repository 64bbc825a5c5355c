"""Features of any size."""

import numpy as np

import headlab


def made_up_features(
    dim: int, classes: int, each: int, views: int = 0, base_classes: int = 0
) -> headlab.Features:
    """Overlapping classes of uneven size, with a shared offset and a falling spectrum."""
    random = np.random.default_rng(0)
    spectrum = (1 + np.arange(dim, dtype=np.float32)) ** -0.35

    def noise(*shape: int) -> np.ndarray:
        return spectrum * random.standard_normal((*shape, dim), np.float32)

    def split(first: int, count: int, **others: headlab.Features | None) -> headlab.Features:
        labels = np.repeat(np.arange(count), each + random.integers(each // 2 + 1, size=count))
        images = offset + 0.5 * noise(count)[labels] + noise(len(labels))
        augmented = (images + 0.5 * noise(len(labels)) for _ in range(views))
        return headlab.Features(np.stack([images, *augmented]), first + labels, **others)

    offset = noise()
    return split(0, classes, base=split(classes, base_classes) if base_classes else None)
