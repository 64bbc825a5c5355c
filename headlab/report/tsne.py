"""Exact t-SNE (van der Maaten and Hinton, 2008) of a few points.

It takes milliseconds, where importing scikit-learn's would add a second to every sweep.
"""

import numpy as np


def tsne(points: np.ndarray, perplexity: float = 15, steps: int = 300) -> np.ndarray:
    """[n, d] to [n, 2], starting from the principal components."""
    centred = points.astype(np.float64) - points.mean(0)
    gram = centred @ centred.T
    wanted = _affinities(_square_distances(gram), min(perplexity, (len(points) + 1) / 3))
    flat = 1e-2 * np.linalg.eigh(gram)[1][:, -2:]
    velocity = np.zeros_like(flat)
    for step in range(steps):
        exaggeration, momentum = (4, 0.5) if step < steps // 5 else (1, 0.9)
        nearness = 1 / (1 + _square_distances(flat @ flat.T))
        np.fill_diagonal(nearness, 0)
        pull = (exaggeration * wanted - nearness / nearness.sum()) * nearness
        gradient = pull.sum(1, keepdims=True) * flat - pull @ flat
        velocity = momentum * velocity - len(flat) / exaggeration * gradient
        flat += velocity
    return flat


def _square_distances(gram: np.ndarray) -> np.ndarray:
    return gram.diagonal() + gram.diagonal()[:, None] - 2 * gram


def _affinities(distances: np.ndarray, perplexity: float) -> np.ndarray:
    """Each point's Gaussian over the others, with its width found by bisection, made symmetric."""
    others = ~np.eye(len(distances), dtype=bool)
    gaps = (distances - distances.min(1, where=others, initial=np.inf, keepdims=True)).clip(0)
    log_sharpness = np.zeros((len(gaps), 1))
    for halving in range(16):
        exponents = np.exp(log_sharpness) * gaps
        weights = np.exp(-exponents) * others
        total = weights.sum(1, keepdims=True)
        entropy = np.log(total) + (weights * exponents).sum(1, keepdims=True) / total
        log_sharpness += np.sign(entropy - np.log(perplexity)) * 10 / 2**halving
    chances = weights / total
    return (chances + chances.T) / (2 * len(gaps))
