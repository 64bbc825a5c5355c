"""A softmax over the support, summed by class."""

import numpy as np
from numpy import ndarray

from cache.compiling import kernel
from headlab.kernels.buffers import buffer
from headlab.kernels.elementary import exp
from headlab.kernels.simd import LANES, load, maximum, splat, store


@kernel
def _attend(out: ndarray, all_similarities: ndarray, bounds: ndarray, scale: float) -> None:
    for episode in range(len(out)):
        chances, similarities = out[episode], all_similarities[episode]
        for column in range(0, chances.shape[1], LANES):
            top, mass = splat(-np.inf), splat(0.0)
            for member in range(len(similarities)):
                top = maximum(top, load(similarities, member, column))
            for way in range(len(chances)):
                share = splat(0.0)
                for member in range(bounds[episode, way], bounds[episode, way + 1]):
                    share += exp(scale * (load(similarities, member, column) - top))
                store(chances, way, column, share)
                mass += share
            for way in range(len(chances)):
                store(chances, way, column, load(chances, way, column) / mass)


def attend(similarities: ndarray, bounds: ndarray, scale: float) -> ndarray:
    """Each class's share of softmax(scale * similarities [B, S, Q padded]): [B, ways, Q padded]."""
    out = buffer(len(bounds), bounds.shape[1] - 1, similarities.shape[2])
    _attend(out, similarities, bounds, scale)
    return out
