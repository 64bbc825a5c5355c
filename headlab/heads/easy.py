"""EASY (Bendou et al., 2022): SimpleShot on the average of each image's views.

The paper's ensemble is this head on a store that joins several backbones' features.
"""

import numpy as np

from cache.options import option
from headlab.episodes.batch import Batch
from headlab.episodes.features import Features
from headlab.episodes.table import Table
from headlab.heads.simpleshot import SimpleShot


class Easy(SimpleShot):
    """SimpleShot on each image's views averaged, for the support and the queries alike."""

    name = "easy"
    needs_views = True
    views: int = option(30, "Augmented views to add to the clean one, at most.", least=1)

    def views_used(self, available: int) -> int:
        return min(self.views, available)

    def base_table(self, base: Features) -> Table:
        return base.table.averaged(self.views)

    def scores(self, batch: Batch) -> np.ndarray:
        return super().scores(batch.averaged(self.views))
