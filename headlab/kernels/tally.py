"""From scores to predictions, their chances and the accuracy, in one pass."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cache.compiling import kernel
from headlab.kernels.elementary import exp
from headlab.kernels.simd import LANES, if_less, load_within, maximum, splat, store_within, total


class Tally(NamedTuple):
    predictions: ndarray  # int16 [B, q]; a tie goes to the lower class
    tops: ndarray  # [B, q], the predictions' scores
    chances: ndarray  # [B, q], the softmax at the predictions; empty unless asked for
    accuracy: ndarray  # [B], in percent; NaN where a score is NaN, or a best one is not finite


@kernel
def _tally(out: Tally, all_scores: ndarray, labels: ndarray) -> None:
    for episode in range(len(labels)):
        scores, hits, known, poison = all_scores[episode], splat(0.0), splat(0.0), splat(0.0)
        for column in range(0, labels.shape[1], LANES):
            top, chosen = splat(-np.inf), splat(0.0)
            for way in range(len(scores)):
                score = load_within(scores, way, column, 0.0)
                poison += 0 * maximum(score, -1.0)  # which keeps a NaN, and drops minus infinity
                chosen = if_less(top, score, np.int32(way), chosen)
                top = maximum(top, score)
            label = load_within(labels, episode, column, -1.0)
            hits += if_less((chosen - label) * (chosen - label), 0.5, 1.0, 0.0)
            known += if_less(label, 0.0, 0.0, 1.0)
            poison += 0 * top
            store_within(out.predictions, episode, column, chosen)
            store_within(out.tops, episode, column, top)
            if len(out.chances):
                mass = splat(0.0)
                for way in range(len(scores)):
                    mass += exp(load_within(scores, way, column, 0.0) - top)
                store_within(out.chances, episode, column, 1 / mass)
        out.accuracy[episode] = 100 * np.float64(total(hits + poison)) / total(known)


def tally(scores: ndarray, labels: ndarray, chances: bool = False) -> Tally:
    """Judge `scores` [B, q, ways] by `labels` [B, q], of which the negative are not counted."""
    out = Tally(
        np.empty(labels.shape, np.int16),
        np.empty(labels.shape, np.float32),
        np.empty((len(labels) * chances, labels.shape[1]), np.float32),
        np.empty(len(labels)),
    )
    by_class = scores.transpose(0, 2, 1)
    if scores.dtype == np.float32:
        _tally(out, _as_lines(by_class), np.require(labels, np.int32, ["C", "W"]))
        return out
    # Rounding to float32 could tie close scores, so the kernel gets their gaps to the best.
    gaps = by_class.astype(np.float64, order="C")
    tops = gaps.max(1)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps -= tops[:, None]
        narrow = gaps.astype(np.float32) - np.float32(1e-30) * (gaps < 0)
    return tally(narrow.transpose(0, 2, 1), labels, chances)._replace(tops=tops)


def _as_lines(by_class: ndarray) -> ndarray:
    """With each class's scores side by side in memory, as our kernels leave them."""
    usable = by_class.strides[2] == by_class.itemsize and by_class.flags.behaved
    return by_class if usable else by_class.copy()
