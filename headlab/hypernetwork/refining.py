"""The paper's "Ours+LR": logistic regression that starts from the generated classifier.

The problem is strictly convex, so a run to the end would forget its start and equal `lr`. The
start can matter only to a run that is cut short, and this one is some steps of gradient descent.
"""

import numpy as np
from scipy.special import softmax

from headlab.episodes.batch import Batch


def descend(
    batch: Batch, weights: np.ndarray, biases: np.ndarray, steps: int, c: float
) -> tuple[np.ndarray, np.ndarray]:
    """Descend c x (summed cross-entropy) + |W|^2 / 2, at a step size that cannot overshoot.

    Each iterate is `kept` x the start + `shares` @ support, so a step needs only the Gram matrix.
    """
    support, gram = batch.support, batch.gram[..., : batch.supports]
    c = c / 2 if batch.ways == 2 else c  # as in `lr`
    rate = 1 / (1 + c / 2 * np.abs(gram + 1).sum(2).max(1))[:, None, None]
    targets = batch.labels[:, None] == np.arange(batch.ways)[:, None]
    start = weights @ support.transpose(0, 2, 1)  # [B, ways, S]
    kept, shares, offsets = np.ones_like(rate), np.zeros_like(start), biases[..., None]
    for _ in range(steps):
        errors = c * (softmax(kept * start + shares @ gram + offsets, axis=1) - targets)
        kept = kept * (1 - rate)
        shares = shares - rate * (shares + errors)
        offsets = offsets - rate * errors.sum(2, keepdims=True)
    return kept * weights + shares @ support, offsets[..., 0]
