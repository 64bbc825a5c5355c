"""Matching Networks (Vinyals et al., 2016), without the context embeddings.

A query attends to every support image by cosine similarity, and a class gets its images' attention.
"""

import numpy as np

from cache.options import option
from headlab.contract.compiled import SimilarityHead
from headlab.episodes.batch import Batch
from headlab.kernels.attention import attend


class Matching(SimilarityHead):
    """A softmax over cosine similarities to the support, summed by class."""

    name = "matching"
    scores_are = "probabilities"
    scale: float = option(10.0, "Multiplies the cosines.", least=0.01, most=1e4)

    def scores(self, batch: Batch) -> np.ndarray:
        return batch.as_scores(attend(batch.similarities, batch.bounds, self.scale))
