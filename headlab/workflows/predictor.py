"""A saved model, opened to name the class of new photos."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from backbone.data.parallel import decode_batches
from backbone.data.walking import list_images
from backbone.embedding import Embedder
from backbone.hardware import Hardware
from backbone.networks.model import Backbone
from backbone.networks.saving import read_backbone
from backbone.options import RunOptions
from cache.errors import HeadlabError
from headlab.models.folder import read_description, read_model
from headlab.models.model import Linear, Model, familiarity
from headlab.workflows.options import UNKNOWN, PredictOptions

PHOTOS_AT_ONCE = 1024  # decoding runs ahead of the network by no more than this
CLOSE_CALL = 0.01  # half precision moves an embedding less than this towards a boundary

Location = str | os.PathLike[str]


class Prediction(NamedTuple):
    path: Path
    label: str | None = None  # None for a photo that cannot be read
    confidence: float | None = None  # None for that, and for an unknown one
    runners_up: tuple[tuple[str, float], ...] = ()
    familiarity: float | None = None
    embedding: np.ndarray | None = None
    error: str | None = None


def open_model(folder: Path, device: str = "auto") -> tuple[Model, Backbone]:
    current = read_description(folder)
    try:
        model, saved = read_model(folder, device)
        backbone = read_backbone(folder / saved.parts.network)
    except (HeadlabError, OSError):
        if read_description(folder) == current:
            raise
        return open_model(folder, device)  # a refit has just replaced its parts
    if backbone.fingerprint != saved.backbone_fingerprint:
        raise HeadlabError(f"{folder} is damaged: its head was fitted to another network.")
    return model, backbone


class Predictor:
    """An open model. Keep one for repeated calls."""

    def __init__(self, folder: Location, options: PredictOptions | None = None) -> None:
        self.options = options = options or PredictOptions()
        hardware = Hardware.alone(RunOptions(device=options.device, precision=options.precision))
        self.model, self.backbone = open_model(Path(folder), options.device)
        if options.unknown and UNKNOWN in self.model.class_names:
            raise HeadlabError(
                f"{folder} has a class named {UNKNOWN!r}, which --unknown would make ambiguous. "
                "Rename that class and fit again."
            )
        self.runners_up = min(options.runners_up, len(self.model.class_names) - 1)
        self._embedder = Embedder(self.backbone, hardware)

    def __call__(self, images: Location | Iterable[Location]) -> Iterator[Prediction]:
        """A prediction for each file, and for each image in each folder, in order."""
        paths = [path for source in as_locations(images) for path in list_images([source])]
        for start in range(0, len(paths), PHOTOS_AT_ONCE):
            some = paths[start : start + PHOTOS_AT_ONCE]
            for rows, pixels, failed in decode_batches(some, self._embedder.viewer.source):
                places = range(rows.start, rows.stop)
                readable = [place not in failed for place in places]
                answers = self._answers(
                    [some[at] for at in places if at not in failed], pixels[readable]
                )
                for at in places:
                    yield Prediction(some[at], error=failed[at]) if at in failed else next(answers)

    def _answers(self, paths: list[Path], pixels: np.ndarray) -> Iterator[Prediction]:
        unit, norms = _embed(self._embedder, pixels)
        scorer = self.model.scorer
        rounded = self._embedder.hardware.precision != "float32"
        # Close calls are decided in float32, so that any machine and ONNX give the same label.
        if (
            rounded
            and isinstance(scorer, Linear)
            and (close := scorer.clearance(unit) < CLOSE_CALL).any()
        ):
            unit[close], norms[close] = _embed(self._exact, pixels[close])
        chances, names = self.model.probabilities(unit, norms), self.model.class_names
        ranks = np.argsort(-chances, axis=1, kind="stable")[:, : self.runners_up + 1]
        for row, near in enumerate(familiarity(unit, self.model.centres).tolist()):
            ranked = tuple((names[label], float(chances[row, label])) for label in ranks[row])
            if not norms[row]:
                yield Prediction(paths[row], error="the network gives it no usable embedding")
            elif self.options.unknown and near < self.model.threshold:
                yield Prediction(paths[row], UNKNOWN, None, ranked[:-1], near, unit[row])
            else:
                yield Prediction(paths[row], *ranked[0], ranked[1:], near, unit[row])

    @cached_property
    def _exact(self) -> Embedder:
        return Embedder(self.backbone, replace(self._embedder.hardware, precision="float32"))


def as_locations(images: Any) -> list[Location]:
    several = isinstance(images, Iterable) and not isinstance(images, str)
    sources = list(images) if several else [images]
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            raise HeadlabError(
                f"Expected paths of files or folders, but got a {type(source).__name__}."
            )
    return sources


def _embed(embedder: Embedder, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unit rows and their lengths. A row that is not finite becomes zeros, and spoils no other."""
    raw = embedder.embed_pixels(pixels)
    raw[~np.isfinite(raw).all(1)] = 0
    norms = np.linalg.norm(raw, axis=1)
    return raw / np.where(norms, norms, 1)[:, None], norms
