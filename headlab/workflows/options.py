"""The options of fit, predict and export."""

from dataclasses import dataclass

from cache.options import Checked, option


@dataclass(frozen=True)
class FitOptions(Checked):
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")


@dataclass(frozen=True)
class PredictOptions(Checked):
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")


@dataclass(frozen=True)
class ExportOptions(Checked):
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
