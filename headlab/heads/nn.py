"""One nearest neighbour. On unit-length features, distance and angle agree on which it is."""

import numpy as np

from headlab.contract.compiled import SimilarityHead
from headlab.episodes.batch import Batch
from headlab.kernels.products import class_maxima


class NearestNeighbour(SimilarityHead):
    """The class of the nearest support image."""

    name = "nn"

    def scores(self, batch: Batch) -> np.ndarray:
        return batch.as_scores(class_maxima(batch.similarities, batch.bounds))
