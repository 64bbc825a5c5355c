"""LaplacianShot (Ziko et al., 2020), with the rectified prototypes of Liu, Song and Qin (2020).

A query prefers the nearest prototype, and also the labels of the queries nearest to it.
"""

import numpy as np

from cache.draws.sampler import Shape
from cache.errors import HeadlabError
from cache.options import option
from headlab.contract.head import Head
from headlab.episodes.batch import Batch
from headlab.kernels.buffers import as_rows, pad
from headlab.kernels.laplacian import smooth
from headlab.kernels.products import blend, dots

MAX_QUERIES = 30_000  # their similarities to each other take 3.6 GB


class LaplacianShot(Head):
    """Nearest rectified prototype, smoothed over the queries' nearest neighbours."""

    name = "laplacianshot"
    transductive = True
    threadsafe = True
    scores_are = "probabilities"
    weight: float = option(0.7, "Pull of each neighbour's label.", least=0, most=1000)
    scale: float = option(10.0, "Multiplies the squared distances.", least=0.01, most=1000)
    neighbours: int = option(2, "Other queries that pull on each.", least=1, most=1000)
    steps: int = option(20, "Updates of the labels.", least=0, most=10_000)
    rectify: bool = option(True, "Move the prototypes towards the queries nearest to them.")
    shift: bool = option(True, "Move the queries' mean onto the support's.")

    def block_size(self, shape: Shape, dim: int) -> int:
        return super().block_size(shape, max(dim, shape.query_rows))

    def scores(self, batch: Batch) -> np.ndarray:
        if batch.queries > MAX_QUERIES:
            raise HeadlabError(
                f"{self.label} takes {MAX_QUERIES:,} queries at most, but got {batch.queries:,}."
            )
        query = batch.query_table.padded, batch.query_rows
        shift = _support_mean_less_query_mean(batch) * self.shift
        prototypes = _rectified(batch, shift) if self.rectify else batch.means[0]
        # Minus the squared distance from a shifted query, less what is the same for every class.
        closeness = batch.project(2 * self.scale * prototypes)
        closeness += self.scale * np.vecdot(prototypes, 2 * shift - prototypes)[..., None]
        return batch.as_scores(smooth(closeness, *query, self.neighbours, self.weight, self.steps))


def _support_mean_less_query_mean(batch: Batch) -> np.ndarray:
    shots = np.diff(batch.bounds)[:, None].astype(np.float32)
    evenly = pad(np.full((len(batch), 1, batch.queries), 1 / batch.queries))
    query_mean = blend(evenly, batch.query_table.padded, batch.query_rows)
    return shots @ batch.means[0] / batch.supports - query_mean


def _rectified(batch: Batch, shift: np.ndarray) -> np.ndarray:
    """The mean of each class's support and shifted queries, weighted by exp(cosine to its mean)."""
    means, squares = batch.means
    directions = means / np.sqrt(np.maximum(squares, 1e-24))[..., None]
    support, ways = (batch.support_table.padded, batch.support_rows), np.arange(batch.ways)[:, None]
    of_support = dots(*as_rows(directions), *support)[..., : batch.supports]
    of_support = np.exp(of_support) * (batch.labels[:, None] == ways)

    lengths = batch.project(2 * shift) + 1 + np.vecdot(shift, shift)[..., None]
    cosines = batch.project(directions) + np.vecdot(directions, shift)[..., None]
    cosines = (cosines / np.sqrt(np.maximum(lengths, 1e-6)))[..., : batch.queries]
    of_queries = np.exp(cosines) * (cosines == cosines.max(1, keepdims=True))

    gained = of_queries.sum(2, keepdims=True)
    sums = blend(pad(of_support), *support) + gained * shift
    sums += blend(pad(of_queries), batch.query_table.padded, batch.query_rows)
    return sums / (of_support.sum(2, keepdims=True) + gained)
