"""What held-out photos decide: the sharpness of the probabilities, and where unknown begins."""

import math

import numpy as np
from scipy.optimize import minimize_scalar

# A log-normal prior on the factor for the logits of `fit_head`. The best factor was 7 to 22 on
# CIFAR-FS base and validation classes and Omniglot, with DINOv2 and ResNet-18.
USUAL_SHARPNESS, SHARPNESS_SPREAD = 12.0, 0.4
LOGITS_AT_MOST = 2_000_000


def fit_sharpness(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """The likeliest inverse temperature for held-out `logits` [n, classes].

    A few photos often give no error, which the plain likelihood takes for certainty. So, as in
    Platt scaling, each of n labels counts as right with a probability of (n + 1) / (n + 2).
    """
    step, doubt = logits.size // LOGITS_AT_MOST + 1, 1 / (weights.sum() + 2)
    logits, labels, weights = logits[::step], labels[::step], weights[::step] * step
    gaps = logits - logits.max(1, keepdims=True)
    own, usual = gaps[np.arange(len(gaps)), labels], math.log(USUAL_SHARPNESS)
    others = (gaps.sum(1) - own) / (gaps.shape[1] - 1)
    target = (1 - doubt) * own + doubt * others

    def cost(exponent: float) -> float:
        sharpness = math.exp(exponent)
        losses = np.log(np.exp(sharpness * gaps).sum(1)) - sharpness * target
        return float(weights @ losses) + ((exponent - usual) / SHARPNESS_SPREAD) ** 2 / 2

    found = minimize_scalar(cost, bounds=(usual - 6, usual + 3), options={"xatol": 0.005})
    return math.exp(found.x)


def unknown_threshold(held_out: np.ndarray, centres: np.ndarray, rate: float) -> float:
    """The familiarity that about `rate` of new photos of the known classes fall short of.

    With nothing held out, each class stands in for a stranger, and half of those fall short.
    """
    if len(held_out):
        return float(np.quantile(held_out, rate, method="weibull"))
    cosines = centres @ centres.T
    np.fill_diagonal(cosines, -1)
    return float(np.median(cosines.max(1)))
