"""Which classes of a data set a backbone has met, where a copy may call them something else."""

import re
from collections.abc import Iterable
from dataclasses import replace

from backbone.data.benchmarks import BENCHMARKS
from backbone.data.imageset import ImageSet
from backbone.networks.model import History

# Pickles without names give "fc100 test 007", or "test 007" if only their shape tells the set.
NUMBERED = re.compile(r"(?:(?P<benchmark>\S+) )?(?P<place>(?P<split>train|val|test) \d{3,})")
TURN = re.compile(r"/rot\d{3}$")


def seen_classes(history: History, data: ImageSet, split: str) -> list[str]:
    """The split's classes that the weights were trained on, or may have been.

    A class that has only a number could be any class of that split of its benchmark.
    """
    named_in_history = [
        name for name, known in BENCHMARKS.items() if f"of {known.title}" in history.pretraining
    ]
    trained = {TURN.sub("", name) for name in history.trained_classes}
    numbered = {place for name in trained for place in _places(name, named_in_history)}
    parts = {(benchmark, part) for benchmark, part, _ in numbered}

    def met(name: str) -> bool:
        places = _places(name, [data.benchmark])
        if name in trained or not numbered.isdisjoint(places):
            return True
        could_be = {name}.union(*(BENCHMARKS[own].splits[part] for own, part, _ in places))
        # Within one benchmark the numbers themselves tell classes apart.
        own = {benchmark for benchmark, _, _ in places}
        others = (BENCHMARKS[other].splits[part] for other, part in parts if other not in own)
        return any(not could_be.isdisjoint(names) for names in (trained, *others))

    return [name for name in data.splits[split].items.class_names if met(TURN.sub("", name))]


def picking_classes(history: History, data: ImageSet, split: str) -> list[str]:
    """The test classes on which a checkpoint was picked. Of other splits, that is expected."""
    picked_on = replace(history, trained_classes=history.validation_classes)
    return seen_classes(picked_on, data, split) if split == "test" else []


def _places(name: str, benchmarks: Iterable[str | None]) -> list[tuple[str, str, str]]:
    """For a numbered class, each (benchmark, split, split and number) that it may stand for."""
    if not (match := NUMBERED.fullmatch(name)):
        return []
    candidates = [match["benchmark"]] if match["benchmark"] else benchmarks
    return [(each, match["split"], match["place"]) for each in candidates if each in BENCHMARKS]
