"""Linear discriminant analysis for few examples: a shrunk covariance, and angles for distances."""

import numpy as np

from cache.options import option
from headlab.contract.head import LinearHead
from headlab.episodes.batch import Batch

BETWEEN = 0.3  # how much the spread of the class means counts as noise, since those are uncertain


class Discriminant(LinearHead):
    """Nearest class mean by angle, after centring and whitening on the support itself."""

    name = "lda"
    threadsafe = True
    shrinkage: float = option(1.0, "Pull of the covariance to a sphere.", least=1e-3, most=1e6)

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        means = batch.means[0][..., : batch.dim]
        centre = means.mean(1, keepdims=True)  # of the classes, so that a large one gains nothing
        offsets = means - centre
        within = batch.support - means[np.arange(len(batch))[:, None], batch.labels]
        between = offsets * (BETWEEN * (batch.supports / batch.ways) ** 0.5)
        noise = np.concatenate([within, between], axis=1)
        ridge = self.shrinkage * np.square(noise).sum((1, 2), keepdims=True) / batch.supports
        directions = _whiten(offsets, noise / np.sqrt(ridge + 1e-20))
        lengths = np.sqrt(np.maximum((directions * offsets).sum(2, keepdims=True), 1e-20))
        weights = directions / lengths
        return weights, -(weights * centre).sum(2)


def _whiten(rows: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """rows (I + noise' noise)^-1, by the smaller of two linear systems."""
    count, dim = noise.shape[1:]
    identity = np.eye(min(count, dim), dtype=np.float32)
    if count < dim:
        return rows - np.linalg.solve(identity + noise @ noise.mT, noise @ rows.mT).mT @ noise
    return np.linalg.solve(identity + noise.mT @ noise, rows.mT).mT
