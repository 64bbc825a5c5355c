"""From scores to predictions and counts, in one pass."""

import math

import numpy as np
from numpy import ndarray

from cache.compiling import kernel


@kernel
def _tally(
    scores: ndarray, labels: ndarray, predictions: ndarray, tops: ndarray, accuracy: ndarray
) -> int:
    for episode in range(len(scores)):
        top, chosen, broken = tops[episode], predictions[episode], False
        for query in range(len(top)):
            top[query], chosen[query] = -math.inf, 0
        for way in range(scores.shape[1]):
            for query in range(len(top)):
                score = scores[episode, way, query]
                broken |= score != score
                chosen[query] = np.int32(way) if score > top[query] else chosen[query]
                top[query] = score if score > top[query] else top[query]
        hits = known = 0
        for query in range(len(top)):
            hits += chosen[query] == labels[episode, query]
            known += labels[episode, query] >= 0
            broken |= abs(top[query]) == math.inf
        if broken:
            return episode
        accuracy[episode] = 100 * hits / known
    return -1


def tally(scores: ndarray, labels: ndarray) -> tuple[ndarray, ndarray, ndarray, int]:
    """Predictions and top scores [B, q], and accuracy [B], from `scores` [B, q, ways].

    A tie goes to the lower class. The last value is the first episode with a NaN, or with no
    finite best score, and -1 if there is none.
    """
    kind = np.float32 if scores.dtype == np.float32 else np.float64
    predictions, tops = np.empty(labels.shape, np.int32), np.empty(labels.shape, kind)
    accuracy = np.empty(len(labels))
    by_class = np.require(scores.transpose(0, 2, 1), kind, ["C", "W"])
    broken = _tally(by_class, np.require(labels, np.int32, ["C", "W"]), predictions, tops, accuracy)
    return predictions, tops, accuracy, broken


def top_chances(logits: ndarray, tops: ndarray) -> ndarray:
    """The softmax of `logits` [B, q, ways] at their largest entries, `tops` [B, q]."""
    odds = logits.transpose(0, 2, 1) - tops[:, None]
    return 1 / np.exp(odds, out=odds).sum(1)
