"""Prototypical Networks with the angle in place of the distance."""

import numpy as np

from headlab.contract.compiled import MeansHead
from headlab.contract.head import LinearHead
from headlab.episodes.batch import Batch
from headlab.kernels.products import affine


class Cosine(MeansHead, LinearHead):
    """Nearest class mean by cosine similarity."""

    name = "cosine"

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        means, squares = batch.means
        directions = means[..., : batch.dim] * _inverse_roots(squares)[..., None]
        return directions, np.zeros_like(squares)

    def scores(self, batch: Batch) -> np.ndarray:
        similarities, squares = batch.mean_similarities
        return batch.as_scores(affine(similarities, _inverse_roots(squares), 0))


def _inverse_roots(squares: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(np.maximum(squares, 1e-24))
