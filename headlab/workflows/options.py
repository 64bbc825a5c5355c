"""The options of fit, predict and export."""

from dataclasses import dataclass
from typing import Literal

from backbone.data.options import DataOptions
from backbone.options import RunOptions
from cache.options import Checked, option, option_as_in

DEFAULT_BACKBONE = "timm:vit_small_patch14_dinov2.lvd142m"
UNKNOWN = "unknown"

Precision = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True)
class FitOptions(Checked):
    backbone: str | None = option(
        None, "timm:NAME or a checkpoint [the model's own, or else DINOv2 small]."
    )
    head: str | None = option(None, "A SPEC or a grid [chosen by cross-validation].")
    unknown_rate: float = option(
        0.05, "Share of known classes' photos that predict --unknown may lose.", least=0, most=0.5
    )
    copy_distance: float = option(
        0.05, "Photos nearer than this share of the mean distance are copies.", least=0, most=1
    )
    skip_unreadable: bool = option_as_in(DataOptions, "skip_unreadable")
    class_depth: int | None = option_as_in(DataOptions, "class_depth")
    group_by_folder: bool = option_as_in(DataOptions, "group_by_folder")
    merge_splits: bool = option_as_in(DataOptions, "merge_splits")
    characters: bool = option_as_in(DataOptions, "characters")
    image_size: int | None = option_as_in(RunOptions, "image_size")
    device: str = option_as_in(RunOptions, "device")
    precision: Precision = option_as_in(RunOptions, "precision")
    overwrite: bool = option(False, "Replace a model that is damaged, or mostly of other classes.")


@dataclass(frozen=True)
class PredictOptions(Checked):
    unknown: bool = option(False, f"Answer {UNKNOWN!r} for a photo that resembles no class.")
    runners_up: int = option(2, "How many further classes to list.", least=0, most=1000)
    device: str = option_as_in(RunOptions, "device")
    precision: Precision = option_as_in(RunOptions, "precision")
    overwrite: bool = option(False, "Replace a file that predict did not write.")


@dataclass(frozen=True)
class ExportOptions(Checked):
    overwrite: bool = option(False, "Replace a file that export did not write.")
