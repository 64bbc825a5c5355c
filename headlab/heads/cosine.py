"""Prototypical Networks with the angle in place of the distance."""

import numpy as np

from headlab.contract.compiled import MeansHead
from headlab.contract.head import LinearHead
from headlab.episodes.batch import Batch


class Cosine(MeansHead, LinearHead):
    """Nearest class mean by cosine similarity."""

    name = "cosine"

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        means, squares = batch.means
        return means[..., : batch.dim] * _inverse_lengths(batch), np.zeros_like(squares)

    def scores(self, batch: Batch) -> np.ndarray:
        return batch.as_scores(batch.mean_similarities * _inverse_lengths(batch))


def _inverse_lengths(batch: Batch) -> np.ndarray:
    return 1 / np.sqrt(np.maximum(batch.means[1], 1e-24))[..., None]
