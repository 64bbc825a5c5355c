"""`import-features`: from files of features to a store."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cache.errors import HeadlabError, listing
from cache.fingerprints import fingerprint
from cache.importing.options import ImportOptions
from cache.importing.readers import Columns, read_features, read_labels
from cache.labelling import number_items
from cache.layout import SPLITS, Items, Provenance, blocks_of, normalise
from cache.pickles import as_text
from cache.progress import say
from cache.splits import require_split, split_named
from cache.writer import BlockWriter, check_destination, writing


@dataclass(frozen=True)
class Part:
    """One split: some rows of one file's features [view, n, d]."""

    path: Path
    features: np.ndarray
    rows: np.ndarray
    items: Items


def import_features(sources: Sequence[str], out: Path, options: ImportOptions) -> None:
    """Write the store `out` from sources of the form `[SPLIT=]FILE`."""
    check_destination(out)
    if not sources or len(options.labels) not in (0, len(sources)):
        raise HeadlabError("Give at least one FILE, and with --labels one label file for each.")
    parts: dict[str, Part] = {}
    contents = {}
    for number, source in enumerate(sources):
        split, path = _parse(source)
        columns = read_features(path)
        if options.labels:
            columns["labels"] = read_labels(Path(options.labels[number]))
        if not split and "split" not in columns and len(sources) > 1:
            raise HeadlabError(f"With several files, each names its split, as in test={path}.")
        for name, part in _parts(columns, path, split, options).items():
            if name in parts:
                raise HeadlabError(f"Both {parts[name].path} and {path} give the {name} split.")
            parts[name] = part
            contents[name] = fingerprint(part.features, part.rows)
    shapes = {part.features.shape[::2] for part in parts.values()}
    if len(shapes) > 1:
        raise HeadlabError(f"The files differ in (views, dimensions): {listing(sorted(shapes))}.")
    views, dim = shapes.pop()
    content, name = fingerprint(contents), options.backbone_name or ""
    provenance = Provenance(
        backbone=name or "imported",
        backbone_fingerprint=fingerprint("imported", dim, name, None if name else content),
        content_fingerprint=content,
        pretraining=options.pretraining,
        notes={"data": ", ".join(dict.fromkeys(part.path.name for part in parts.values()))},
    )
    splits = _with_distinct_classes(parts)
    with writing(
        out, splits, views=views, dim=dim, provenance=provenance, overwrite=options.overwrite
    ) as todo:
        for block in todo:
            part = parts[block.split]
            BlockWriter(out).write(block, part.features[:, part.rows[block.rows]])


def _parse(source: str) -> tuple[str | None, Path]:
    split, equals, rest = source.partition("=")
    if not equals or (Path(source).exists() and not split_named(split)):
        return None, Path(source).expanduser()
    return require_split(split, source), Path(rest).expanduser()


def _parts(
    columns: Columns, path: Path, split: str | None, options: ImportOptions
) -> dict[str, Part]:
    if "labels" not in columns:
        columns = _by_position(columns["features"], path, split, options.classes)
    features = columns.pop("features")
    if features.ndim not in (2, 3) or features.dtype.kind not in "fiu" or not features.size:
        raise HeadlabError(
            f"Expected numbers [n, d] or [view, n, d] in {path}, but got {features.dtype} "
            f"{list(features.shape)}."
        )
    features = features[None] if features.ndim == 2 else features
    count = features.shape[1]
    _check_rows(features, path)
    if "class_names" in columns:
        names, numbers = columns.pop("class_names"), np.asarray(columns["labels"])
        if names.ndim != 1:
            raise HeadlabError(f"The class_names of {path} must be a list, in the labels' order.")
        if numbers.dtype.kind in "iu":
            if numbers.min() < 0 or numbers.max() >= len(names):
                raise HeadlabError(f"{path} has labels beyond its {len(names)} class_names.")
            if twice := _repeated(names[np.unique(numbers)].tolist()):
                raise HeadlabError(f"{path} gives several classes the name {listing(twice)}.")
            columns["labels"] = names[numbers]
    texts = {name: _texts(values, count, name, path) for name, values in columns.items()}
    if blank := [row for row, label in enumerate(texts["labels"]) if not label]:
        raise HeadlabError(f"{path} has rows with no label, counting from 0: {listing(blank)}.")
    spelt = texts.get("split") or [split or "test"] * count
    meaning = {text: require_split(text, str(path)) for text in set(spelt)}
    if split and set(meaning.values()) != {split}:
        raise HeadlabError(f"{path} has splits of its own, so leave out `{split}=`.")
    parts = {}
    for name in sorted(set(meaning.values())):
        rows = [row for row, text in enumerate(spelt) if meaning[text] == name]
        own = {key: [values[row] for row in rows] for key, values in texts.items()}
        ids = own.get("ids") or [f"{name}/{row}" for row in range(len(rows))]
        if repeated := _repeated(ids):
            raise HeadlabError(f"{path} repeats the ids {listing(repeated)}.")
        items = number_items(ids, own["labels"], own.get("groups", ()))
        parts[name] = Part(path, features, np.array(rows), items)
    return parts


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, times in Counter(names).items() if times > 1]


def _by_position(
    features: np.ndarray, path: Path, split: str | None, classes: Sequence[int]
) -> Columns:
    """EASY's tensor [class, image, dim], whose classes are base, validation and novel in turn."""
    if features.ndim != 3:
        raise HeadlabError(f"{path} has no labels. Give a file of them with --labels.")
    count, each, dim = features.shape
    columns: Columns = {
        "features": features.reshape(-1, dim),
        "labels": np.arange(count).repeat(each),
    }
    if split and not classes:
        return columns
    if len(classes) != 3 or sum(classes) != count:
        raise HeadlabError(
            f"{path} looks like [class, image, dim] with {count} classes. Say how many are train, "
            "val and test, as in --classes 64,16,20; or give --labels if it is [view, n, d]."
        )
    return columns | {"split": np.repeat(SPLITS, np.multiply(classes, each))}


def _check_rows(features: np.ndarray, path: Path) -> None:
    """Before anything is written, and by the file's own row numbers."""
    for block in blocks_of("", features.shape[1]):
        normalise(features[:, block.rows], str(path), block.start)


def _texts(values: Any, count: int, name: str, path: Path) -> list[str]:
    array = np.asarray(values, object)
    if array.shape not in ((count,), (count, 1)):
        raise HeadlabError(f"{path} has {count:,} rows, but {name} of shape {list(array.shape)}.")
    return [_text(value) for value in array.ravel()]


def _text(value: Any) -> str:
    if value is None or value != value:
        return ""
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return as_text(int(value) if whole else value)


def _with_distinct_classes(parts: dict[str, Part]) -> dict[str, Items]:
    """In a store, one name is one class, and no class is in two splits."""
    splits = {name: part.items for name, part in parts.items()}
    names = [label for items in splits.values() for label in items.class_names]
    shared = _repeated(names)
    if not shared:
        return splits
    apart = len({part.path for part in parts.values()}) == len(parts)
    if not apart or not all(map(str.isdecimal, names)):
        raise HeadlabError(
            f"The splits share the classes {listing(shared)}, so they are not base and novel "
            "classes. Import one split alone or, if each numbers its own classes from 0, give "
            "each as a file of its own."
        )
    say("The files reuse class numbers, so each is taken to number classes of its own.")
    return {
        name: replace(items, class_names=[f"{name}/{label}" for label in items.class_names])
        for name, items in splits.items()
    }
