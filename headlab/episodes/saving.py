"""Episodes in a file. They name their images by id, so they replay on any backbone's features."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from cache.draws.sampler import Draw
from cache.errors import HeadlabError, listing
from cache.files import check_format, replacing
from cache.fingerprints import fingerprint
from cache.options import build
from headlab.episodes.features import Features, as_features
from headlab.episodes.protocol import Protocol
from headlab.episodes.sampling import Episodes

FORMAT = "headlab episode file"
FORMAT_VERSION = 1


def save_episodes(episodes: Episodes, path: str | os.PathLike[str]) -> None:
    if Path(path).exists():
        _read(path)  # only an episode file may be replaced
    arrays: dict[str, Any] = episodes.whole._asdict()
    for side, features in (("support", episodes.features), ("query", episodes.query_features)):
        arrays[f"{side}_ids"] = np.array(features.ids, str)
    arrays["class_names"] = np.array(episodes.features.class_names, str)
    header = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "protocol": asdict(episodes.protocol),
        "seed": episodes.seed,
        "fingerprint": fingerprint(arrays),
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(path)) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, header=json.dumps(header), **arrays)


def load_episodes(
    path: str | os.PathLike[str], features: Features, query_features: Features | None = None
) -> Episodes:
    """The saved episodes, on features of the same images in any order."""
    header, arrays = _read(path)
    features = as_features(features)
    queried = features if query_features is None else as_features(query_features)
    names = arrays["class_names"]
    for side, source in (("support", features), ("query", queried)):
        used, labels = arrays[side], arrays[f"{side}_labels"]
        rows = _renumber(used, arrays[f"{side}_ids"], source.ids, "images", source)
        saved = np.take_along_axis(arrays["classes"], labels.clip(0), 1)
        now = _positions(source.class_names, names.tolist())[source.labels[rows]]
        if (changed := (saved != now) & (labels >= 0)).any():
            moved = listing(np.unique(arrays[f"{side}_ids"][used[changed]]))
            raise HeadlabError(
                f"These images of {path} have another class in {source.name}: {moved}."
            )
        arrays[side] = rows
    arrays["classes"] = _renumber(
        arrays["classes"], names, features.class_names, "classes", features
    )
    drawn = Draw._make(arrays[field] for field in Draw._fields)
    protocol = build(Protocol, header["protocol"])
    if protocol.ways == "all" and drawn.classes.shape[1] < len(features.class_names):
        protocol = replace(protocol, ways=int(drawn.ways[0]))
    episodes = Episodes(features, protocol, len(drawn.ways), header["seed"], query_features, drawn)
    if episodes.sampler.straddles(drawn):
        raise HeadlabError(
            f"The episodes of {path} were drawn without the groups of {features.name}, and take "
            "support and queries from one group. Draw them again."
        )
    return episodes


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with np.load(path) as file:
            arrays = dict(file)
        header = json.loads(arrays.pop("header").item())
    except Exception as error:  # NumPy, zipfile and zlib each have errors of their own
        raise HeadlabError(f"{path} is not a readable {FORMAT} ({error}).") from None
    check_format(header, path, FORMAT, FORMAT_VERSION)
    if header["fingerprint"] != fingerprint(arrays):
        raise HeadlabError(f"{path} is damaged: it does not match its checksum.")
    return header, arrays


def _positions(names: Any, among: Any) -> np.ndarray:
    numbers = {name: place for place, name in enumerate(among)}
    return np.array([numbers.get(name, -1) for name in names], np.int32)


def _renumber(
    used: np.ndarray, saved: np.ndarray, now: Any, what: str, source: Features
) -> np.ndarray:
    if len(set(now)) < len(now):
        raise HeadlabError(f"Episodes cannot be replayed on {source.name}: its {what} share names.")
    renumbered = np.where(used < 0, -1, _positions(saved.tolist(), now)[used])
    if (absent := (renumbered < 0) & (used >= 0)).any():
        raise HeadlabError(
            f"The saved episodes use {what} that are not in {source.name}: "
            f"{listing(np.unique(saved[used[absent]]))}."
        )
    return renumbered.astype(np.int32)
