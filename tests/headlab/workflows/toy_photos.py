"""Patterns of colour as photos, and a model of them on a tiny untrained network."""

import csv
import shutil

import numpy as np
import torch
from PIL import Image

from backbone.data.decoding import Geometry
from backbone.networks.loading import IMAGENET_COLOURS, new_backbone
from backbone.networks.model import Preprocessing
from backbone.networks.saving import save_backbone
from headlab.workflows.fit import fit
from headlab.workflows.options import FitOptions, PredictOptions
from headlab.workflows.predict import Predictor

NAMES = ["=sum, <b>", "café 猫", "plain"]
GEOMETRY = Geometry(16)


def photo(kind, number):
    pattern = np.random.default_rng(kind).uniform(0, 255, (3, 3, 3))
    pattern += np.random.default_rng([kind, number]).normal(0, 30, pattern.shape)
    return Image.fromarray(pattern.clip(0, 255).astype(np.uint8)).resize((40, 32))


def add_class(root, kind, name, numbers=range(5)):
    (root / name).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        photo(kind, number).save(root / name / f"{number}.png")


def tiny_network(folder, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        save_backbone(new_backbone("conv4", Preprocessing(GEOMETRY, *IMAGENET_COLOURS)), folder)
    return str(folder)


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def labels_from(model, paths, **options):
    return [found.label for found in Predictor(model, PredictOptions(**options))(paths)]


def write_fitted(root):
    """Fill `root` with the folders data, new, network and model."""
    for kind, name in enumerate(NAMES):
        add_class(root / "data", kind, name)
        add_class(root / "new", kind, name, range(5, 7))
    fit(root / "data", root / "model", FitOptions(backbone=tiny_network(root / "network")))
    return root


def copy_fitted(root, target):
    return [shutil.copytree(root / name, target / name) for name in ("data", "model")]
