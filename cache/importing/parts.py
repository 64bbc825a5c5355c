"""From one file's columns to its splits, each with checked rows, labels, ids and groups."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cache.errors import HeadlabError, listing
from cache.importing.readers import Columns
from cache.labelling import number_items
from cache.layout import SPLITS, Items, blocks_of, normalise
from cache.pairing import row_ids
from cache.pickles import as_text
from cache.splits import require_split

WHOLE = re.compile(r"\d+\.0+|\d\.\d+e\+\d\d")  # class numbers that were saved as floats


@dataclass(frozen=True)
class Part:
    """One split: some rows of one file's features [view, n, d]."""

    path: Path
    features: np.ndarray
    rows: np.ndarray
    items: Items


def parts_of(
    columns: Columns, path: Path, split: str | None, classes: Sequence[int]
) -> dict[str, Part]:
    """`split` is what the user called the file, and `classes` is the option of that name."""
    if "labels" not in columns:
        columns = _labelled_by_position(columns["features"], path, split, classes)
    features = _usable(columns.pop("features"), path)
    count = features.shape[1]
    if "class_names" in columns:
        columns["labels"] = _names(np.asarray(columns["labels"]), columns.pop("class_names"), path)
    texts = {name: _texts(values, count, name, path) for name, values in columns.items()}
    if blank := [row for row, label in enumerate(texts["labels"]) if not label]:
        raise HeadlabError(f"{path} has rows with no label, counting from 0: {listing(blank)}.")
    if all(map(WHOLE.fullmatch, set(texts["labels"]))):
        texts["labels"] = [text_of(float(label)) for label in texts["labels"]]
    spelt = texts.pop("split", [split or "test"] * count)
    meaning = {text: require_split(text, str(path)) for text in set(spelt)}
    if split and set(meaning.values()) != {split}:
        raise HeadlabError(f"{path} has splits of its own, so leave out `{split}=`.")
    parts = {}
    for name in sorted(set(meaning.values())):
        rows = [row for row, text in enumerate(spelt) if meaning[text] == name]
        own = {key: [values[row] for row in rows] for key, values in texts.items()}
        ids = own.get("ids") or row_ids(name, len(rows))
        if twice := repeated(ids):
            raise HeadlabError(f"{path} repeats the ids {listing(map(repr, twice))}.")
        items = number_items(ids, own["labels"], own.get("groups", ()))
        parts[name] = Part(path, features, np.array(rows), items)
    return parts


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, times in Counter(names).items() if times > 1]


def _labelled_by_position(
    features: np.ndarray, path: Path, split: str | None, classes: Sequence[int]
) -> Columns:
    """EASY's tensor [class, image, dim], whose classes are base, validation and novel in turn."""
    if features.ndim != 3:
        raise HeadlabError(f"{path} has no labels. Give a file of them with --labels.")
    count, each, dim = features.shape
    columns = {"features": features.reshape(-1, dim), "labels": np.arange(count).repeat(each)}
    if split and not classes:
        return columns
    if len(classes) != 3 or sum(classes) != count:
        raise HeadlabError(
            f"{path} looks like [class, image, dim] with {count} classes. Say how many are train, "
            "val and test, as in --classes 64,16,20; or give --labels if it is [view, n, d]."
        )
    return columns | {"split": np.repeat(SPLITS, np.multiply(classes, each))}


def _usable(features: np.ndarray, path: Path) -> np.ndarray:
    """As [view, n, d]. Bad rows are refused before any writing, by the file's own numbers."""
    if features.shape[2:] == (1, 1):  # as a network's last pooling leaves them
        features = features[..., 0, 0]
    if features.ndim not in (2, 3) or features.dtype.kind not in "fiu" or not features.size:
        raise HeadlabError(
            f"Expected numbers [n, d] or [view, n, d] in {path}, but got {features.dtype} "
            f"{list(features.shape)}."
        )
    features = features[None] if features.ndim == 2 else features
    for block in blocks_of("", features.shape[1]):
        normalise(features[:, block.rows], str(path), block.start)
    return features


def _names(labels: np.ndarray, class_names: np.ndarray, path: Path) -> np.ndarray:
    if class_names.ndim != 1:
        raise HeadlabError(f"The class_names of {path} must be a list, in the labels' order.")
    if labels.dtype.kind not in "iu":
        return labels
    if labels.min() < 0 or labels.max() >= len(class_names):
        raise HeadlabError(f"{path} has labels beyond its {len(class_names)} class_names.")
    if twice := repeated(class_names[np.unique(labels)].tolist()):
        raise HeadlabError(f"{path} gives several classes the name {listing(twice)}.")
    return class_names[labels]


def _texts(values: Any, count: int, name: str, path: Path) -> list[str]:
    array = np.asarray(values, object)
    if array.shape not in ((count,), (count, 1)):
        raise HeadlabError(
            f"The features of {path}, as [n, d] or [view, n, d], have n = {count:,}, but the "
            f"{name} have the shape {list(array.shape)}."
        )
    return [text_of(value) for value in array.ravel()]


def text_of(value: Any) -> str:
    if value is None or value != value:
        return ""
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return as_text(int(value) if whole else value)
