"""A fitted classifier of embeddings. Using a linear one loads no head."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import softmax


class Scorer(Protocol):
    def logits(self, unit: np.ndarray, norms: np.ndarray) -> np.ndarray:
        """[n, classes], for unit-length rows [n, d] and their former lengths [n]."""

    def scaled(self, factor: float) -> "Scorer": ...


@dataclass(frozen=True)
class Linear:
    weights: np.ndarray  # [classes, d]
    biases: np.ndarray  # [classes]

    def logits(self, unit: np.ndarray, norms: np.ndarray) -> np.ndarray:
        return unit @ self.weights.T + self.biases

    def scaled(self, factor: float) -> "Linear":
        return Linear(self.weights * factor, self.biases * factor)

    def clearance(self, unit: np.ndarray) -> np.ndarray:
        """How far each row lies from the boundary between its two likeliest classes."""
        second, first = np.argpartition(unit @ self.weights.T + self.biases, -2)[:, -2:].T
        normals = self.weights[first] - self.weights[second]
        lead = (normals * unit).sum(1) + self.biases[first] - self.biases[second]
        return lead / np.maximum(np.linalg.norm(normals, axis=1), 1e-20)


@dataclass(frozen=True)
class Model:
    class_names: list[str]
    head: str  # its SPEC
    scorer: Scorer  # calibrated
    centres: np.ndarray  # [classes, d]: the class means, of unit length
    threshold: float  # the familiarity below which a photo is unknown

    def probabilities(self, unit: np.ndarray, norms: np.ndarray) -> np.ndarray:
        return softmax(self.scorer.logits(unit, norms).astype(np.float64), axis=1)


def familiarity(unit: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The cosine to the nearest class. Probabilities only compare classes, so they cannot tell."""
    return (unit @ centres.T).max(1)
