"""`import-features`: from files of features to a store."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from cache.errors import HeadlabError, listing
from cache.filling import fill, say_contents
from cache.fingerprints import fingerprint
from cache.importing.options import ImportOptions
from cache.importing.parts import Part, parts_of, repeated, text_of
from cache.importing.readers import Columns, read_features, read_labels
from cache.layout import Block, Items, Provenance
from cache.progress import say
from cache.splits import require_split, split_named
from cache.writer import BlockWriter, check_destination, writing

RARITY = 1000  # unrelated files are taken for the same classes less than once in so many
ROWS_A_MEAN = 100


def import_features(sources: Sequence[str], out: Path, options: ImportOptions) -> None:
    """Write the store `out` from sources of the form `[SPLIT=]FILE`."""
    check_destination(out)
    parts = _read_parts(sources, options)
    shapes = {part.features.shape[::2] for part in parts.values()}
    if len(shapes) > 1:
        raise HeadlabError(f"The files differ in (views, dimensions): {listing(sorted(shapes))}.")
    (views, dim), splits = shapes.pop(), _with_distinct_classes(parts)
    contents = {split: fingerprint(part.features, part.rows) for split, part in parts.items()}
    content, name = fingerprint(contents), options.backbone_name or ""
    provenance = Provenance(
        backbone=name or "imported",
        backbone_fingerprint=fingerprint("imported", dim, name, None if name else content),
        content_fingerprint=content,
        pretraining=options.pretraining,
        notes={"data": ", ".join(dict.fromkeys(part.path.name for part in parts.values()))},
    )

    def write(block: Block) -> None:
        part = parts[block.split]
        BlockWriter(out).write(block, part.features[:, part.rows[block.rows]])

    with writing(
        out, splits, views=views, dim=dim, provenance=provenance, overwrite=options.overwrite
    ) as todo:
        fill(todo, write)
    say_contents(out, dim, splits)


def _read_parts(sources: Sequence[str], options: ImportOptions) -> dict[str, Part]:
    if not sources or len(options.labels) not in (0, len(sources)):
        raise HeadlabError("Give at least one FILE, and with --labels one label file for each.")
    parts: dict[str, Part] = {}
    headers = set()
    for number, (split, path) in enumerate([_parse(source) for source in sources]):
        columns = read_features(path, labelled=not options.labels)
        if options.labels:
            columns = _with_labels(columns, Path(options.labels[number]).expanduser())
        if "dimension_names" in columns:
            headers.add(tuple(columns.pop("dimension_names")))
        if len(headers) > len(set(map(frozenset, headers))):
            raise HeadlabError(f"{path} has its columns in another order than the file before it.")
        if len(sources) > 1 and not split and "split" not in columns and "labels" in columns:
            raise HeadlabError(f"With several files, each names its split, as in test={path}.")
        for name, part in parts_of(columns, path, split, options.classes).items():
            if parts.setdefault(name, part) is not part:
                raise HeadlabError(f"Both {parts[name].path} and {path} give the {name} split.")
    return parts


def _parse(source: str) -> tuple[str | None, Path]:
    split, equals, rest = source.partition("=")
    if not equals or (Path(source).exists() and not split_named(split)):
        return None, Path(source).expanduser()
    return require_split(split, source), Path(rest).expanduser()


def _with_labels(columns: Columns, path: Path) -> Columns:
    given = read_labels(path)
    ids = [[*map(text_of, each["ids"].ravel())] for each in (columns, given) if "ids" in each]
    if len(ids) == 2 and ids[0] != ids[1]:
        raise HeadlabError(f"{path} has other ids than the features, or has them in another order.")
    return columns | given


def _with_distinct_classes(parts: dict[str, Part]) -> dict[str, Items]:
    """In a store, one name is one class, and no class is in two splits."""
    splits = {name: part.items for name, part in parts.items()}
    names = [label for items in splits.values() for label in items.class_names]
    shared = repeated(names)
    if not shared:
        return splits
    apart = len({part.path for part in parts.values()}) == len(parts)
    if not apart or not all(map(str.isdecimal, names)):
        raise HeadlabError(
            f"The splits share the classes {listing(shared)}, so they are not base and novel "
            "classes. Import one split alone or, if each numbers its own classes from 0, give "
            "each as a file of its own."
        )
    for one, other in combinations(parts.values(), 2):
        if _number_alike(one, other):
            raise HeadlabError(
                f"{one.path} and {other.path} hold the same classes, since most lie nearest to "
                "the class of their own number. They are not base and novel ones: import one alone."
            )
    say("The files reuse class numbers, so each is taken to number classes of its own.")
    return {
        name: replace(items, class_names=[f"{name}/{label}" for label in items.class_names])
        for name, items in splits.items()
    }


def _number_alike(one: Part, other: Part) -> bool:
    """Whether, of the numbers that both use, too many for luck stand for like classes."""
    shared = sorted(set(one.items.class_names) & set(other.items.class_names))
    if len(shared) < 2:
        return False
    cosines = _directions(one, shared) @ _directions(other, shared).T
    alike = int((cosines.argmax(1) == np.arange(len(shared))).sum())
    rarity = len(shared) ** alike // math.comb(len(shared), alike)
    return 2 * alike > len(shared) and rarity > RARITY


def _directions(part: Part, names: list[str]) -> np.ndarray:
    """From the centre of these classes to the mean of each."""
    label_of = {name: label for label, name in enumerate(part.items.class_names)}
    members = (part.rows[part.items.labels == label_of[name]][:ROWS_A_MEAN] for name in names)
    means = np.array([part.features[0, rows].mean(0, np.float64) for rows in members])
    means -= means.mean(0)
    return means / np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1e-20)
