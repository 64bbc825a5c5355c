"""The backbone of a lifelong run, which goes on training by the shot-free recipe (equation 9)."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from backbone.augmentation import Viewer
from backbone.data.imageset import ImageSplit
from backbone.data.options import DataOptions
from backbone.data.sources import open_data
from backbone.embedding import Embedder
from backbone.hardware import Hardware
from backbone.networks.loading import load_backbone
from backbone.networks.model import Backbone
from backbone.networks.seen import picking_classes, seen_classes
from backbone.options import RunOptions, TrainOptions
from backbone.training.job import Training
from cache.errors import HeadlabError, listing
from cache.fingerprints import fingerprint
from cache.layout import Items, normalise
from headlab.episodes.features import Features
from headlab.metatraining.layers import class_means
from headlab.metatraining.options import LifelongOptions

IMAGES_A_CLASS = 16  # in an episode; fewer are repeated, each time with an augmentation of its own
EPISODES_A_STEP = 2


class GrowingBackbone:
    """Rows are row numbers in the split whose classes arrive."""

    def __init__(self, source: str, options: LifelongOptions, reading: DataOptions) -> None:
        self.options, self.data = options, open_data(source, reading)
        if options.split not in self.data.splits:
            raise HeadlabError(
                f"{source} has no {options.split} split, only {listing(self.data.splits)}."
            )
        self.arriving = self.data.splits[options.split]
        self.start = load_backbone(str(options.backbone), options.image_size, data=self.data)
        asked = self.start.history, self.data, options.split
        if met := seen_classes(*asked) or picking_classes(*asked):
            raise HeadlabError(
                f"{options.backbone} was trained or validated on {len(met)} of the classes that "
                f"would arrive, so they are not new: {listing(sorted(met))}."
            )
        # The run's folder was claimed as a whole, so a stale network in it may go.
        self.run = RunOptions(device=options.device, seed=options.seed, overwrite=True)
        self.viewer = Viewer(self.start.preprocessing, side=self.data.side)
        unflipped = ["characters"] if reading.characters else []
        self.fingerprint = fingerprint(self.data.fingerprint, self.start.fingerprint, *unflipped)

    def labelled(self) -> Features:
        """The arriving images' labels and groups, which are all that a draw reads."""
        items = self.arriving.items
        blank = np.ones((len(items), 1))
        return Features(blank, items.labels, class_names=items.class_names, groups=items.groups)

    def embed(
        self, backbone: Backbone, rows: np.ndarray, split: ImageSplit | None = None
    ) -> np.ndarray:
        pixels = (split or self.arriving).pixels(self.viewer.source, rows)
        raw = Embedder(backbone, Hardware.alone(self.run), self.viewer).embed_pixels(pixels)
        return normalise(raw, "The network's output")[0]

    def identities(
        self,
        backbone: Backbone,
        rows: np.ndarray,
        labels: np.ndarray,
        split: ImageSplit | None = None,
    ) -> np.ndarray:
        """The direction of each class's mean, [classes, d]."""
        embedded = torch.from_numpy(self.embed(backbone, rows, split))
        means = class_means(embedded[None], torch.from_numpy(labels).long()[None])[0]
        return torch.nn.functional.normalize(means, dim=1).numpy()

    def train(
        self, backbone: Backbone, rows: np.ndarray, labels: np.ndarray, out: Path
    ) -> Backbone:
        """`backbone` after more training on these images and on some of each base class."""
        lesson = self._lesson(rows, labels)
        items = lesson.items
        means = self.identities(backbone, np.arange(len(lesson)), items.labels, lesson)
        scale = {name: value for name, value in backbone.beside.items() if name == "log_scale"}
        start = replace(
            backbone,
            name=self.start.name,
            beside=scale | {"identities": torch.from_numpy(means)},
            history=replace(backbone.history, base_classes=list(items.class_names)),
        )
        training = TrainOptions(
            recipe="shot-free",
            preset="shot-free-adam",
            schedule="one-cycle",
            steps=self.options.steps,
            learning_rate=self.options.learning_rate,
            batch_size=EPISODES_A_STEP,
            freeze_batch_norm=True,  # a few images of a few classes would skew its statistics
            validations=1,
        )
        data = replace(self.data, splits={"train": lesson})
        return Training(data, start, self.run, training).run(out)

    def _lesson(self, rows: np.ndarray, labels: np.ndarray) -> ImageSplit:
        classes = [(self.arriving, rows[labels == label]) for label in np.unique(labels)]
        if self.options.replay and (base := self.data.splits.get("train")):
            random = np.random.default_rng(self.options.seed)
            owners = base.items.labels
            members = (np.flatnonzero(owners == label) for label in np.unique(owners))
            classes += [(base, random.permutation(each)[: self.options.replay]) for each in members]
        names = [split.items.class_names[split.items.labels[each[0]]] for split, each in classes]
        images = [
            (label, split, row)
            for label, (split, each) in enumerate(classes)
            for row in np.resize(each, max(len(each), IMAGES_A_CLASS))
        ]
        ids = [split.items.ids[row] for _, split, row in images]
        turns = [0 if split.turns is None else split.turns[row] for _, split, row in images]
        return ImageSplit(
            Items(ids, np.array([label for label, _, _ in images]), names),
            [split.pictures[row] for _, split, row in images],
            np.array([split.digests[row] for _, split, row in images]),
            self.data.side,
            np.array(turns),
        )
