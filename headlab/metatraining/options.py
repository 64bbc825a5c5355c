"""The options of meta-train and lifelong."""

from dataclasses import dataclass

from cache.options import Checked, option


@dataclass(frozen=True)
class MetaTrainOptions(Checked):
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")


@dataclass(frozen=True)
class LifelongOptions(Checked):
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
