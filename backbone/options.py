"""The options of training and extraction. Light to import, since `--help` is made from them."""

from dataclasses import dataclass
from typing import Literal

from cache.options import Checked, option

RecipeName = Literal["supervised", "rotation", "shot-free", "episodic", "distill", "skd"]
AugmentationName = Literal["none", "shift", "shift-flip", "shift-flip-jitter", "resized-crop"]
ScheduleName = Literal["steps", "plateau", "one-cycle"]


@dataclass(frozen=True)
class RunOptions(Checked):
    """What training and extraction share."""

    image_size: int | None = option(
        None, "Side of the network's input, in pixels [the backbone's own].", least=8, most=2048
    )
    augmentation: AugmentationName | None = option(
        None, "How training images and stored views vary [by data set and backbone]."
    )
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "auto: bfloat16 where the hardware has it, else float16 on a GPU."
    )
    compile: Literal["auto", "on", "off"] = option(
        "auto", "Use torch.compile; auto does so for long runs on a GPU."
    )
    seed: int = option(0, "Seed of the weights, batches and views.", least=0, most=2**63 - 1)
    overwrite: bool = option(False, "Replace a store or network that was made another way.")


@dataclass(frozen=True)
class TrainOptions(Checked):
    """How a network is trained. What is left at None comes from the preset."""

    recipe: RecipeName = option("rotation", "The training objective.")
    preset: str | None = option(None, "A named schedule [the published one for the recipe].")
    epochs: float | None = option(
        None, "Passes over the base images; the schedule is scaled to fit.", least=1e-3, most=1e5
    )
    steps: int | None = option(
        None, "The length in steps, in place of epochs.", least=1, most=10**8
    )
    optimizer: Literal["sgd", "adam"] | None = option(None, "sgd has Nesterov momentum 0.9.")
    schedule: ScheduleName | None = option(None, "How the learning rate changes.")
    learning_rate: float | None = option(None, "The highest learning rate.", least=0)
    weight_decay: float | None = option(None, "L2 weight decay.", least=0)
    batch_size: int | None = option(
        None, "Images a step, or episodes for shot-free and episodic.", least=1, most=65_536
    )
    train_ways: int | None = option(None, "Classes in a training episode.", least=2)
    train_shots: int | None = option(None, "Support images a class in training.", least=1)
    train_queries: int | None = option(None, "Query images a class in training.", least=1)
    train_head: Literal["proto", "feat"] = option("proto", "The head that episodic trains through.")
    rotation_weight: float = option(2.0, "Weight of the rotation loss.", least=0)
    entropy_weight: float = option(1.0, "Weight of shot-free's entropy term.", least=0)
    scale_decay: float = option(0.0, "Weight decay on shot-free's logit scale.", least=0)
    identity_width: int = option(
        1, "Width of shot-free's identities, in embedding widths.", least=1, most=100
    )
    identity_map: Literal["project", "lift"] = option(
        "project", "Project wider identities down, or lift the embedding up to them."
    )
    dropout: float = option(0.1, "Dropout on the embedding, in shot-free.", least=0, most=0.95)
    teacher: str | None = option(None, "The checkpoint that distill and skd learn from.")
    freeze_batch_norm: bool = option(False, "Keep BatchNorm's statistics as they are.")
    validations: int | None = option(
        None, "How often in the run to validate and keep the best network.", least=1, most=100_000
    )


@dataclass(frozen=True)
class ExtractOptions(Checked):
    """What a store holds for each image."""

    views: int = option(5, "Augmented views beside the clean one.", least=0, most=1000)
