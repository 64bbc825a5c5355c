"""Small made-up features and stores."""

from pathlib import Path

import numpy as np

from cache.fingerprints import fingerprint
from cache.layout import Items, Provenance
from cache.writer import BlockWriter, writing

REPOSITORY = Path(__file__).parents[1]


def clusters(classes=10, each=30, dim=32, views=1, noise=1.5, seed=0):
    """Raw features [view, item, dim] and labels: overlapping classes around a shared offset."""
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(classes), each)
    spread = noise * np.linspace(0.3, 1.7, dim)
    clean = 1 + random.normal(size=(classes, dim))[labels]
    clean += spread * random.normal(size=clean.shape)
    shifts = 0.4 * random.normal(size=(views, *clean.shape))
    shifts[0] = 0
    return (clean + shifts).astype(np.float32), labels


def write_store(path, classes=None, views=3, seed=0, provenance=None, overwrite=False, **shape):
    """A store of `clusters`. `classes` maps each split to its number of classes."""
    classes = classes or {"train": 24, "val": 8, "test": 10}
    raw, splits = {}, {}
    for number, (split, count) in enumerate(classes.items()):
        raw[split], labels = clusters(count, views=views, seed=10 * seed + number, **shape)
        ids = [f"{split}/{row}.png" for row in range(len(labels))]
        splits[split] = Items(ids, labels, [f"{split}-{label}" for label in range(count)])
    origin = Provenance("clusters", "made-up", fingerprint(raw), **(provenance or {}))
    dim = next(iter(raw.values())).shape[-1]
    with writing(
        path, splits, views=views, dim=dim, provenance=origin, overwrite=overwrite
    ) as todo:
        for block in todo:
            BlockWriter(path).write(block, raw[block.split][:, block.rows])
    return path
