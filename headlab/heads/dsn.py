"""Deep Subspace Networks (Simon et al., 2020).

A class of K images is the flat of K - 1 dimensions through them, and a query goes to the nearest.
"""

import numpy as np

from cache.errors import HeadlabError
from headlab.contract.head import Head
from headlab.episodes.batch import Batch
from headlab.episodes.sampling import Episodes
from headlab.kernels.subspaces import closeness, frames


class DeepSubspaces(Head):
    """Distance to each class's subspace. A class of one image also takes one augmented view."""

    name = "dsn"
    threadsafe = True

    def views_used(self, available: int) -> int:
        return min(available, int(self.setting.protocol.shots == 1))

    def check(self, episodes: Episodes) -> None:
        super().check(episodes)
        shape, features = episodes.shape, episodes.features
        self._check_shots(shape.shots, shape.max_shots, features.views, features.dim)

    def scores(self, batch: Batch) -> np.ndarray:
        table, shots = batch.support_table, np.diff(batch.bounds)
        self._check_shots(shots.min(), shots.max(), table.views, table.dim)
        # Frames of unequal size would be padded alike, and a product's rounding follows its size.
        lone = (shots == 1).sum(1)
        if lone.min() < lone.max():
            scores = np.empty((len(batch), batch.queries, batch.ways), np.float32)
            for count in np.unique(lone):
                scores[lone == count] = self.scores(batch.select(lone == count))
            return scores
        spare = table.padded_augmented(1)[0] if shots.min() == 1 else table.padded
        axes, squares, slots = frames(table.padded, spare, batch.support_rows, batch.bounds)
        return batch.as_scores(closeness(batch.project(axes), squares, slots))

    def _check_shots(self, fewest: int, most: int, views: int, dim: int) -> None:
        if fewest == 1 and not views:
            raise HeadlabError(
                f"{self.label} needs augmented views for a class of one image, and there are none."
            )
        if max(most, 2) > dim:
            raise HeadlabError(
                f"{self.label} cannot take {most} shots in {dim} dimensions: a class's subspace "
                "would hold every query."
            )
