"""Deciding which classes are base, validation and novel ones."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from backbone.data.benchmarks import BENCHMARKS, Benchmark
from backbone.data.catalogue import Catalogue, portable
from backbone.data.options import DataOptions
from cache.errors import HeadlabError, listing
from cache.fingerprints import fingerprint
from cache.layout import SPLITS
from cache.progress import say
from cache.splits import split_named
from cache.tables import read_text

Classes = dict[str, set[str]]  # the class names of each split


@dataclass(frozen=True)
class SplitPlan:
    classes: Classes
    benchmark: Benchmark | None = None  # if the split is that benchmark's official one
    pixels_of: Benchmark | None = None  # if the images are a benchmark's, however they are split


def plan_splits(catalogue: Catalogue, options: DataOptions) -> SplitPlan:
    names = {entry.label for entry in catalogue.entries}
    given = {} if options.merge_splits else given_splits(catalogue)
    known = [] if options.benchmark == "none" else list(BENCHMARKS.values())
    fitting = [benchmark for benchmark in known if names == benchmark.classes]
    wanted, stated = BENCHMARKS.get(options.benchmark), catalogue.benchmark if known else None
    official = None
    if options.class_lists:
        classes = _listed(read_class_lists(Path(options.class_lists)), names)
    elif options.split_fractions:
        classes = _drawn(names, options.split_fractions, options.split_seed)
    elif wanted and not (wanted is stated and given):
        classes, official = _official(wanted, names), wanted
    elif given and not shared_classes(given):
        classes, official = given, stated
    elif fitting and not options.merge_splits:
        if len(fitting) > 1:
            choices = " or ".join(f"--benchmark {benchmark.name}" for benchmark in fitting)
            raise HeadlabError(
                f"These classes have more than one official split. Give {choices}, or "
                "--merge-splits for a single split."
            )
        classes = fitting[0].splits
    elif given:
        raise HeadlabError(
            f"The splits share classes ({listing(shared_classes(given), 4)}), so they are not base "
            "and novel classes. Give --split-fractions 0.6,0.2,0.2 or --class-lists to split the "
            "classes afresh, or --merge-splits for a single split."
        )
    else:
        classes = {"test": names}
    matching = (each for each in known if all(classes[at] == each.splits[at] for at in classes))
    official = next(matching, official)
    return SplitPlan(classes, official, official or wanted or stated or next(iter(fitting), None))


def given_splits(catalogue: Catalogue) -> Classes:
    classes = defaultdict(set)
    for entry in catalogue.entries:
        if entry.split:
            classes[entry.split].add(entry.label)
    return dict(classes)


def shared_classes(classes: Classes) -> list[str]:
    counts = Counter(name for names in classes.values() for name in names)
    return sorted(name for name, count in counts.items() if count > 1)


def read_class_lists(folder: Path) -> Classes:
    classes: Classes = defaultdict(set)
    for path in sorted(folder.glob("*.txt")):
        if split := split_named(path.stem):
            lines = read_text(path).splitlines()
            classes[split] |= {portable(name) for line in lines if (name := line.strip())}
    if not any(classes.values()):
        raise HeadlabError(
            f"{folder} is not a folder whose train.txt, val.txt or test.txt lists classes."
        )
    if shared := shared_classes(classes):
        raise HeadlabError(f"The lists in {folder} put classes in two splits: {listing(shared)}.")
    return {split: names for split, names in classes.items() if names}


def _listed(classes: Classes, names: set[str]) -> Classes:
    listed = set().union(*classes.values())
    if missing := sorted(listed - names):
        raise HeadlabError(
            f"The class lists name classes that have no images: {listing(map(repr, missing))}. "
            f"The data's classes are {listing(sorted(names), 4)}."
        )
    if unlisted := sorted(names - listed):
        say(f"Left out {len(unlisted):,} classes that no list names: {listing(unlisted, 4)}.")
    return classes


def _official(benchmark: Benchmark, names: set[str]) -> Classes:
    if foreign := sorted(names - benchmark.classes):
        raise HeadlabError(f"These are not classes of {benchmark.title}: {listing(foreign)}.")
    classes = {split: own & names for split, own in benchmark.splits.items() if own & names}
    if missing := sorted(name for split in classes for name in benchmark.splits[split] - names):
        raise HeadlabError(
            f"This copy of {benchmark.title} lacks {len(missing):,} classes: {listing(missing)}. "
            "Leave out --benchmark to use it as it is."
        )
    return classes


def _drawn(names: set[str], fractions: tuple[float, ...], seed: int) -> Classes:
    """Classes are ordered by a hash, which no version of a random number library can change."""
    order = sorted(names, key=lambda name: fingerprint(seed, name))
    classes, start = {}, 0
    for place, split in enumerate(SPLITS):
        stop = round(len(order) * sum(fractions[: place + 1]) / sum(fractions))
        if fractions[place] and stop == start:
            raise HeadlabError(
                f"A share of {fractions[place]} of {len(order)} classes leaves {split} with none."
            )
        if stop > start:
            classes[split], start = set(order[start:stop]), stop
    return classes
