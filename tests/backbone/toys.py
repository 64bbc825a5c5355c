"""A tiny data set, a tiny network, and short runs on them."""

import sys
from dataclasses import fields

import numpy as np
import torch
from PIL import Image
from torch import nn

from backbone.data.imageset import ImageSet, ImageSplit
from backbone.data.parallel import survey
from backbone.options import RunOptions, TrainOptions
from backbone.training.job import Training
from cache.labelling import number_items

CLASSES = {"train": 6, "val": 5, "test": 5}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--standalone", "--local-addr=127.0.0.1"]


def toy_arrays(seed=0, each=12, side=16):
    """For each split, pixels and labels: every class is a coarse pattern under noise."""
    random, splits = np.random.default_rng(seed), {}
    for split, classes in CLASSES.items():
        labels = np.repeat(np.arange(classes), each)
        patterns = (
            random.uniform(60, 200, (classes, 2, 2, 3)).repeat(side // 2, 1).repeat(side // 2, 2)
        )
        pixels = patterns[labels] + random.normal(0, 40, (len(labels), side, side, 3))
        splits[split] = pixels.clip(0, 255).astype(np.uint8), labels
    return splits


def toy_split(split, pixels, names):
    items = number_items([f"{split}/{row:06}" for row in range(len(names))], names)
    return ImageSplit(items, pixels, survey(pixels).digests, side=pixels.shape[1])


def toy_data(**settings):
    splits = {
        split: toy_split(split, pixels, [f"{split} {label:03}" for label in labels])
        for split, (pixels, labels) in toy_arrays(**settings).items()
    }
    return ImageSet(splits)


def write_toy_folders(folder, **settings):
    for split, (pixels, labels) in toy_arrays(**settings).items():
        for row, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            path = folder / split / f"{split} {label:03}" / f"{row:06}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    return folder


def toy_network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.Tanh(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, nn.Dropout(0.1))


def options(**values):
    """The `run` and `training` arguments of a short run on the CPU."""
    values = {"device": "cpu", "precision": "float32", "steps": 6, "validations": 2} | values
    if values.get("recipe") not in ("shot-free", "episodic"):
        values.setdefault("batch_size", 8)
    run = {f.name: values.pop(f.name) for f in fields(RunOptions) if f.name in values}
    return {"run": RunOptions(**run), "training": TrainOptions(**values)}


def prepared(source, data=None, head=None, **values):
    """A short run that has not begun."""
    chosen = options(**values)
    return Training(data or toy_data(), source, chosen["run"], chosen["training"], head)


def with_used_batch_norm(network, size):
    """Give BatchNorm statistics and weights that are not its neutral first ones."""
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.weight.uniform_(-1, 1.5)
                layer.bias.normal_(0, 0.3)
        network.train()(torch.randn(4, 3, size, size))
    return network.eval()
