"""Opening DATA: a path whose layout is recognised from its content, or a benchmark's name."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from backbone.data.benchmarks import OMNIGLOT
from backbone.data.catalogue import Entry
from backbone.data.imageset import ImageSet, ImageSplit
from backbone.data.options import DataOptions
from backbone.data.parallel import describe_failures, survey
from backbone.data.recognising import locate, read_catalogue
from backbone.data.splitting import given_splits, plan_splits, shared_classes
from cache.errors import HeadlabError, listing
from cache.labelling import number_items
from cache.layout import SPLITS
from cache.progress import say


class Found(NamedTuple):
    """An entry whose picture has been looked at."""

    entry: Entry
    digest: int
    side: int
    turns: int = 0


def open_data(source: str | os.PathLike[str], options: DataOptions | None = None) -> ImageSet:
    """List, check and split the images, without keeping their pixels yet."""
    path, options = locate(os.fspath(source), options or DataOptions())
    catalogue = read_catalogue(path, options)
    plan = plan_splits(catalogue, options)
    split_of = {name: split for split, names in plan.classes.items() for name in names}
    used = [entry for entry in catalogue.entries if entry.label in split_of]
    images = _readable(used, options)
    _report_duplicates(images, split_of)
    usual, turned = plan.pixels_of, plan.pixels_of is OMNIGLOT
    members: dict[str, list[Found]] = defaultdict(list)
    for image in images:
        members[split_of[image.entry.label]] += _four_ways_up(image) if turned else [image]
    splits = {name: _assemble(members[name]) for name in SPLITS if name in members}
    sizes = "; ".join(
        f"{name} {len(split):,} images in {len(split.items.class_names):,} classes"
        for name, split in splits.items()
    )
    return ImageSet(
        splits,
        f"{plan.benchmark.title if plan.benchmark else path.resolve().name} ({sizes})",
        benchmark=plan.benchmark.name if plan.benchmark else None,
        characters=options.characters or set(split_of) <= OMNIGLOT.classes,
        rotations_are_classes=turned,
        size=usual.size if usual else None,
        mean=usual.mean if usual else None,
        deviation=usual.deviation if usual else None,
    )


def open_labelled(source: str | os.PathLike[str], options: DataOptions | None = None) -> ImageSplit:
    """The images to fit one classifier to: all of them, or `train` if its classes recur."""
    path, options = locate(os.fspath(source), options or DataOptions())
    catalogue = read_catalogue(path, options)
    entries, given = catalogue.entries, given_splits(catalogue)
    if "train" in given and shared_classes(given) and not options.merge_splits:
        entries = [entry for entry in entries if entry.split == "train"]
        say(f"Using the {len(entries):,} images of the train split. --merge-splits uses them all.")
    return _assemble(_readable(entries, options))


def _readable(entries: list[Entry], options: DataOptions) -> list[Found]:
    facts = survey([entry.picture for entry in entries])
    failures = {entries[row].id: why for row, why in facts.failures.items()}
    if len(failures) == len(entries):
        first = dict(list(failures.items())[:8])
        raise HeadlabError(
            f"None of the {len(entries):,} images can be read:{describe_failures(first)}"
        )
    if failures and not options.skip_unreadable:
        raise HeadlabError(
            f"Cannot read {len(failures):,} of the images. Replace them, or leave them out with "
            f"--skip-unreadable:{describe_failures(failures)}"
        )
    if failures:
        say(f"Skipped {len(failures):,} unreadable images:{describe_failures(failures)}")
    found = map(Found, entries, facts.digests.tolist(), facts.sides.tolist())
    kept = [image for row, image in enumerate(found) if row not in facts.failures]
    if lost := {entry.label for entry in entries} - {image.entry.label for image in kept}:
        say(f"That leaves out these whole classes: {listing(sorted(lost))}.")
    return kept


def _report_duplicates(images: list[Found], split_of: dict[str, str]) -> None:
    by_digest = defaultdict(list)
    for image in images:
        by_digest[image.digest].append(image.entry)
    if copies := [entries for entries in by_digest.values() if len(entries) > 1]:
        across = sum(len({split_of[entry.label] for entry in entries}) > 1 for entries in copies)
        examples = (" = ".join(entry.id for entry in entries[:2]) for entries in copies)
        say(
            f"{len(copies):,} images appear under more than one name, {across:,} of them across "
            f"splits: {listing(examples, 3)}."
        )


def _four_ways_up(image: Found) -> Iterator[Found]:
    """Omniglot's usual split makes a class of each rotation."""
    for turns in range(4):
        entry, suffix = image.entry, f"/rot{90 * turns:03}"
        turned = Entry(entry.id + suffix, entry.label + suffix, entry.picture, None, entry.group)
        yield Found(turned, image.digest, image.side, turns)


def _assemble(images: list[Found]) -> ImageSplit:
    images = sorted(images, key=lambda image: (image.entry.label, image.entry.id))
    entries, digests, sides, turns = zip(*images, strict=True)
    items = number_items(
        [entry.id for entry in entries],
        [entry.label for entry in entries],
        [entry.group for entry in entries],
    )
    return ImageSplit(
        items,
        [entry.picture for entry in entries],
        np.array(digests, np.uint64),
        side=sides[0] if len(set(sides)) == 1 and sides[0] else None,
        turns=np.array(turns) if any(turns) else None,
    )
