"""The options of meta-train and lifelong."""

from dataclasses import dataclass
from typing import Literal

from cache.options import Checked, option


@dataclass(frozen=True)
class MetaTrainOptions(Checked):
    ways: int = option(5, "Classes in the episodes that the head is for.", least=2)
    shots: int = option(1, "Support images of each class.", least=1)
    max_ways: int | None = option(None, "Train one head for all ways up to this.", least=2)
    max_shots: int | None = option(None, "Train one head for all shots up to this.", least=1)
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    overwrite: bool = option(False, "Replace a head that was trained another way.")


@dataclass(frozen=True)
class LifelongOptions(Checked):
    split: Literal["test", "val"] = option("test", "The split whose classes arrive.")
    classes: int | None = option(
        None, "How many classes arrive in the end [all, up to 40].", least=2
    )
    arriving: int = option(5, "Classes that arrive together.", least=1)
    shots: int = option(5, "Labelled images that come with each class.", least=1)
    queries: int = option(15, "Other images of each class, to score.", least=1)
    runs: int | None = option(
        None, "Draws of the order and the images [100; 1 with --backbone].", least=1, most=100_000
    )
    seed: int = option(0, "Seed of the draws and of the training.", least=0, most=2**62)
    head: str = option("shot-free", "shot-free with its options, or a folder that holds one.")
    backbone: str | None = option(
        None, "For image data: the checkpoint or timm:NAME that goes on training."
    )
    image_size: int | None = option(
        None, "Side of that backbone's input, in pixels [its own].", least=8, most=2048
    )
    steps: int = option(100, "The backbone's training steps at each arrival.", least=1, most=10**8)
    learning_rate: float = option(1e-4, "The backbone's learning rate, for Adam.", least=0)
    replay: int = option(16, "Images of each base class that it goes on training with.", least=0)
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    overwrite: bool = option(False, "Replace results that were made another way.")
