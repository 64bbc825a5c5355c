"""The benchmarks: their official splits, their usual preprocessing, and where they are hosted."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from backbone.data.imageset import Colour


@dataclass(frozen=True, eq=False)
class Download:
    folder: str
    url: str  # of the folder that holds the files
    files: dict[str, str | None]  # each file's MD5, where it is published


@dataclass(frozen=True, eq=False)
class Benchmark:
    name: str
    title: str
    size: int
    mean: Colour
    deviation: Colour
    download: Download

    @cached_property
    def splits(self) -> dict[str, set[str]]:
        official = json.loads(Path(__file__).with_name("official_splits.json").read_bytes())
        return {split: set(names) for split, names in official[self.name].items()}

    @cached_property
    def classes(self) -> set[str]:
        return set().union(*self.splits.values())


def _of_255(red: float, green: float, blue: float) -> Colour:
    return red / 255, green / 255, blue / 255


_CIFAR_PIXELS = 32, (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
_IMAGENET_PIXELS = 84, _of_255(120.396, 115.594, 104.540), _of_255(70.682, 68.276, 72.545)
_OMNIGLOT_PIXELS = 28, (0.922,) * 3, (0.216,) * 3
_ZENODO = "https://zenodo.org/record/7978538/files"  # learn2learn's copies

_CIFAR_FILES = Download(
    "cifar-100",
    "https://www.cs.toronto.edu/~kriz",
    {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
)
_MINI_FILES = Download(
    "mini-imagenet",
    _ZENODO,
    {f"mini-imagenet-cache-{split}.pkl": None for split in ("train", "validation", "test")},
)
_TIERED_FILES = Download(
    "tiered-imagenet",
    _ZENODO,
    {
        f"tiered-imagenet-{split}_{part}.pkl": None
        for split in ("train", "val", "test")
        for part in ("labels", "images_png")
    },
)
_OMNIGLOT_FILES = Download(
    "omniglot",
    "https://raw.githubusercontent.com/brendenlake/omniglot/master/python",
    {
        "images_background.zip": "68d2efa1b9178cc56df9314c21c6e718",
        "images_evaluation.zip": "6b91aef0f799c5bb55b94e3f2daec811",
    },
)

CIFAR_FS = Benchmark("cifar-fs", "CIFAR-FS", *_CIFAR_PIXELS, _CIFAR_FILES)
FC100 = Benchmark("fc100", "FC100", *_CIFAR_PIXELS, _CIFAR_FILES)
MINI = Benchmark("mini-imagenet", "miniImageNet", *_IMAGENET_PIXELS, _MINI_FILES)
TIERED = Benchmark("tiered-imagenet", "tieredImageNet", *_IMAGENET_PIXELS, _TIERED_FILES)
OMNIGLOT = Benchmark("omniglot", "Omniglot", *_OMNIGLOT_PIXELS, _OMNIGLOT_FILES)
BENCHMARKS = {benchmark.name: benchmark for benchmark in (CIFAR_FS, FC100, MINI, TIERED, OMNIGLOT)}


def benchmark_named(text: str) -> Benchmark | None:
    """The benchmark that a name, or the start of a file's name, spells in any way."""
    letters = "".join(filter(str.isalnum, text.casefold()))
    found = (each for name, each in BENCHMARKS.items() if letters.startswith(name.replace("-", "")))
    return next(found, None)
