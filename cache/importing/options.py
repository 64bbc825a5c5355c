"""What a file of features does not say about itself."""

from dataclasses import dataclass

from cache.options import Checked, option


@dataclass(frozen=True)
class ImportOptions(Checked):
    labels: tuple[str, ...] = option((), "A label file for each FILE that has no labels.")
    classes: tuple[int, ...] = option(
        (), "Train, val and test classes in a [class, image, dim] tensor: 64,16,20.", least=0
    )
    backbone_name: str | None = option(
        None, "The network's name. Imports under one name count as one backbone."
    )
    pretraining: str = option("unknown", "The data that the network was trained on, in words.")
    overwrite: bool = option(False, "Replace a store that was made from something else.")
