"""Prototypical Networks (Snell et al., 2017): the nearest class mean."""

import numpy as np

from headlab.contract.compiled import MeansHead
from headlab.contract.head import LinearHead
from headlab.episodes.batch import Batch
from headlab.kernels.products import affine


class Proto(MeansHead, LinearHead):
    """Nearest class mean by Euclidean distance."""

    name = "proto"

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        means, squares = batch.means
        return 2 * means[..., : batch.dim], -1 - squares

    def scores(self, batch: Batch) -> np.ndarray:
        """Minus the squared distance, for a query of unit length."""
        similarities, squares = batch.mean_similarities
        return batch.as_scores(affine(similarities, 2, -1 - squares))
