"""How a data set is found, read and split."""

import math
from dataclasses import dataclass
from typing import Literal

from cache.errors import HeadlabError
from cache.options import Checked, option

BenchmarkChoice = Literal[
    "auto", "none", "cifar-fs", "fc100", "mini-imagenet", "tiered-imagenet", "omniglot"
]


@dataclass(frozen=True)
class DataOptions(Checked):
    download: bool = option(False, "Fetch the benchmark that DATA names, unless it is here.")
    download_dir: str = option("~/.cache/headlab", "Where downloaded benchmarks are kept.")
    mirror: str | None = option(None, "URL of a folder that holds the benchmark's files.")
    benchmark: BenchmarkChoice = option(
        "auto", "Whose official split to apply, where the content does not say."
    )
    class_lists: str | None = option(
        None, "Split by a folder of train.txt, val.txt and test.txt, one class a line."
    )
    split_fractions: tuple[float, ...] = option(
        (), "Split the classes at random into train, val and test: 0.6,0.2,0.2.", least=0, most=1
    )
    split_seed: int = option(0, "Seed of the split by fractions.", least=0)
    merge_splits: bool = option(False, "Ignore the data's own splits and pool its images.")
    class_depth: int | None = option(
        None, "Folder levels that name a class: 1 for CLASS/..., 2 for FAMILY/CLASS/...", least=1
    )
    group_by_folder: bool = option(
        False, "Each folder inside a class is a group, such as the frames of one video."
    )
    characters: bool = option(False, "The images are characters: never flip or rotate them.")
    skip_unreadable: bool = option(False, "Leave out damaged images instead of stopping.")

    def __post_init__(self) -> None:
        super().__post_init__()
        fractions = self.split_fractions
        if fractions and (len(fractions) != 3 or not math.isclose(sum(fractions), 1, abs_tol=0.02)):
            raise HeadlabError(
                "--split-fractions takes three shares (train, val, test) that add up to 1, "
                f"such as 0.6,0.2,0.2, but got {','.join(map(str, fractions))}."
            )
        if fractions and self.class_lists:
            raise HeadlabError("Give --class-lists or --split-fractions, not both.")
