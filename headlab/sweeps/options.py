"""The options of a sweep."""

from dataclasses import dataclass

from cache.options import Checked, option


@dataclass(frozen=True)
class SweepOptions(Checked):
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
