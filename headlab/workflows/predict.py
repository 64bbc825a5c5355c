"""Naming the class of new photos with a saved model."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from backbone.data.parallel import decode_batches, describe_failures
from backbone.data.walking import list_images
from backbone.embedding import Embedder
from backbone.hardware import Hardware
from backbone.networks.model import Backbone
from backbone.networks.saving import read_backbone
from backbone.options import RunOptions
from cache.errors import HeadlabError, listing
from cache.progress import progress, say
from cache.tables import write_csv
from headlab.models.folder import read_description, read_model
from headlab.models.model import Linear, Model, familiarity
from headlab.workflows.options import UNKNOWN, PredictOptions

PHOTOS_AT_ONCE = 1024  # decoding runs ahead of the network by no more than this
CLOSE_CALL = 0.01  # half precision moves an embedding less than this towards a boundary
OUR_HEADER = re.compile(rb"path,label,confidence(,runner_up_\d+,confidence_\d+)*,familiarity,error")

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
        backbone = read_backbone(folder / saved.parts["network"])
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
        paths = [path for source in _sources(images) for path in list_images([source])]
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


def _sources(images: Any) -> list[Location]:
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


def predict(
    model: Location,
    images: Location | Iterable[Location],
    out: Location,
    options: PredictOptions | None = None,
) -> str:
    """Write a CSV row for each of the files, and each image in the folders. Returns a summary."""
    out, options = Path(out), options or PredictOptions()
    claim(out, "predict", options.overwrite, _holds_predictions)
    sources = _sources(images)
    if not (paths := list_images(sources)):
        raise HeadlabError(f"There are no images in {listing(sources)}.")
    predictor = Predictor(model, options)
    places = range(1, predictor.runners_up + 1)
    others = [f"{column}_{place}" for place in places for column in ("runner_up", "confidence")]
    counts: Counter[str] = Counter()
    failures: dict[str, str] = {}

    def rows() -> Iterator[list[object]]:
        for found in progress(predictor(paths), what="Predicting", unit="photos", total=len(paths)):
            if found.label is None:
                failures[str(found.path)] = str(found.error)
            else:
                counts[found.label] += 1
            ranked = [cell for pair in found.runners_up for cell in pair] or [None] * len(others)
            cells = (
                found.path,
                found.label,
                found.confidence,
                *ranked,
                found.familiarity,
                found.error,
            )
            yield [f"{cell:.4f}" if isinstance(cell, float) else cell for cell in cells]
        if not counts:  # and the last predictions stay
            first = dict(list(failures.items())[:8])
            raise HeadlabError(f"None of the images can be read:{describe_failures(first)}")

    write_csv(out, ["path", "label", "confidence", *others, "familiarity", "error"], rows())
    if failures:
        say(f"{len(failures):,} unreadable images get no label:{describe_failures(failures)}")
    tally = listing(f"{name} {count:,}" for name, count in counts.most_common())
    return f"Wrote {counts.total():,} predictions to {out}: {tally}."


def claim(out: Path, command: str, overwrite: bool, is_ours: Callable[[Path], bool]) -> None:
    """Refuse, before any long work, an output file that would cost the user something."""
    if out.exists() and not out.is_file():
        raise HeadlabError(f"{out} is not a file. Give a file's name as --out.")
    if out.exists() and out.stat().st_size and not overwrite and not is_ours(out):
        raise HeadlabError(
            f"{out} was not written by {command}, so it is left alone. "
            "Give another --out, or --overwrite to replace it."
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(out.parent, os.W_OK):
        raise HeadlabError(f"Cannot write to the folder {out.parent}.")


def _holds_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(OUR_HEADER.fullmatch(file.readline(100_000).rstrip()))
