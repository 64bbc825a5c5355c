"""A model as one folder. Its parts are named by their content, and model.json says which count.

A fit writes its parts beside the old ones and then replaces model.json in one step, so a reader
finds the old model or the new one, whenever the fit stops.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from cache.errors import HeadlabError
from cache.files import claimable, owning, read_typed, read_versioned, replacing, write_json
from cache.fingerprints import fingerprint
from headlab.models.model import Linear, Model, Scorer

FORMAT, FORMAT_VERSION, MARKER = "headlab model", 1, "model.json"
HEADER = {"format": FORMAT, "format_version": FORMAT_VERSION}
SUFFIXES = {"network": "", "photos": ".zarr", "head": ".safetensors", "review": ".csv"}
PART = r"^(network|photos|head|review)-[0-9a-f]{16}(\.[a-z]+)?$"
Part = Annotated[str, msgspec.Meta(pattern=PART)]


@dataclass(frozen=True)
class Parts:
    network: Part
    photos: Part
    review: Part
    head: Part


@dataclass(frozen=True)
class Description:
    class_names: list[str]
    head: str
    threshold: float
    backbone_fingerprint: str
    parts: Parts
    checksum: str = ""

    def sealed(self) -> "Description":
        return replace(self, checksum=fingerprint(msgspec.to_builtins(replace(self, checksum=""))))


def part_name(kind: str, *content: Any) -> str:
    return f"{kind}-{fingerprint(*content)[:16]}{SUFFIXES[kind]}"


def parts_in(folder: Path, kind: str = "") -> list[Path]:
    return [path for path in sorted(folder.glob(f"{kind}*")) if re.match(PART, path.name)]


def read_description(folder: Path) -> Description | None:
    """None where the first fit did not finish."""
    if not folder.is_dir():
        raise HeadlabError(f"There is no model folder at {folder}. Make one with `fit`.")
    if read_versioned(folder / MARKER, FORMAT, FORMAT_VERSION) == HEADER:
        return None
    description = read_typed(folder / MARKER, FORMAT, FORMAT_VERSION, Description)
    if description != description.sealed():
        raise HeadlabError(f"{folder / MARKER} is damaged: it does not match its checksum.")
    return description


@contextmanager
def fitting_into(folder: Path, overwrite: bool = False) -> Iterator[Description | None]:
    """Be the only writer of a model's folder, and yield the model that it holds, if any."""
    with owning(folder, MARKER, FORMAT):
        if not (folder / MARKER).exists():
            write_json(folder / MARKER, HEADER)
        try:
            previous = claimable(folder / MARKER, read_description, overwrite)
        except HeadlabError as error:
            raise HeadlabError(f"{error} --overwrite fits a new model in its place.") from None
        yield previous


def save_model(model: Model, folder: Path, backbone_fingerprint: str, **written: str) -> None:
    """Make `model` the folder's, with the other `Parts` already written, and drop all the rest."""
    arrays = {"centres": model.centres}
    if isinstance(model.scorer, Linear):
        arrays |= {"weights": model.scorer.weights, "biases": model.scorer.biases}
    else:
        require_built_in(model.head)
        arrays["scale"] = np.array([model.scorer.scale])  # type: ignore[attr-defined]
    content = save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    parts = Parts(head=part_name("head", content), **written)
    with replacing(folder / parts.head) as scratch:
        scratch.write_bytes(content)
    description = Description(
        model.class_names, model.head, model.threshold, backbone_fingerprint, parts
    )
    write_json(folder / MARKER, HEADER | msgspec.to_builtins(description.sealed()))
    for part in parts_in(folder):
        if part.name not in astuple(parts):
            shutil.rmtree(part) if part.is_dir() else part.unlink()


def read_model(folder: Path, device: str = "auto") -> tuple[Model, Description]:
    saved = read_description(folder)
    if saved is None:
        raise HeadlabError(f"The model {folder} is unfinished. To resume, run `fit` again.")
    path = folder / saved.parts.head
    try:
        content = path.read_bytes()
        arrays = load(content)
        if part_name("head", content) != path.name:
            raise SafetensorError("it does not match its checksum")
    except (FileNotFoundError, SafetensorError) as error:
        raise HeadlabError(f"{path} is damaged or missing ({error}). Run `fit` again.") from None
    if "weights" in arrays:
        scorer: Scorer = Linear(arrays["weights"], arrays["biases"])
    else:
        scorer = _refitted(folder, saved, device).scaled(arrays["scale"].item())
    return Model(saved.class_names, saved.head, scorer, arrays["centres"], saved.threshold), saved


def require_built_in(spec: str) -> None:
    """A head without weights is made again from its SPEC, which must not name code to run."""
    from headlab.contract.registry import built_in_head
    from headlab.contract.spec import expand

    if any(cell.is_folder or not built_in_head(cell.target) for cell in expand(spec)):
        raise HeadlabError(
            f"A model holds no code, so its head is a built-in one or a LinearHead, and {spec} "
            "is neither. From Python, FewShotClassifier takes any inductive head."
        )


def _refitted(folder: Path, saved: Description, device: str) -> Scorer:
    from headlab.contract.spec import as_head
    from headlab.episodes.features import load as load_features
    from headlab.models.fitting import Examples, Refitted, ready

    require_built_in(saved.head)
    features = load_features(folder / saved.parts.photos, allow_seen=True)
    return Refitted(ready(as_head(saved.head), features, device), Examples.of(features))
