"""Matching Networks (Vinyals et al., 2016), without the context embeddings.

A query attends to every support image by cosine similarity, and a class gets its images' attention.
"""

import numpy as np

from cache.draws.sampler import Shape
from cache.options import option
from headlab.contract.compiled import KernelHead
from headlab.episodes.batch import Batch
from headlab.solvers.attention import attend


class Matching(KernelHead):
    """A softmax over cosine similarities to the support, summed by class."""

    name = "matching"
    scores_are = "probabilities"
    scale: float = option(10.0, "Multiplies the cosines.", least=0.01, most=1e4)

    def block_size(self, shape: Shape, dim: int) -> int:
        # At many shots, the common rule leaves room for a Gram matrix that is not needed here.
        return max(super().block_size(shape, dim), 2**19 // (shape.supports * shape.query_rows))

    def scores(self, batch: Batch) -> np.ndarray:
        return batch.as_scores(attend(batch.similarities, batch.bounds, self.scale))
