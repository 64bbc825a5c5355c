"""Closed-form embeddings that stress what tells the base classes apart."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from cache.draws.sampler import Pool

LANDMARKS = 1536
KERNEL_DIRECTIONS = 128


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.sqrt(np.einsum("nd,nd->n", rows, rows)), 1e-12)[:, None]


def class_means(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    pool = Pool.of(labels)
    return np.stack([rows[members].mean(0) for members in np.split(pool.rows, pool.starts[1:-1])])


class Spread:
    """The scatter of some rows about zero, scaled so that its mean eigenvalue is 1."""

    def __init__(self, rows: np.ndarray) -> None:
        values, self.axes = np.linalg.eigh(rows.T @ rows)
        self.values = values.clip(0) / max(values.mean(), 1e-30)

    def power(self, exponent: float, shrinkage: float) -> np.ndarray:
        """(1 + scatter / shrinkage) ** exponent, which infinite shrinkage makes the identity."""
        return (self.axes * (1 + self.values / shrinkage) ** exponent) @ self.axes.T


@dataclass(frozen=True)
class LinearMap:
    centre: np.ndarray
    matrix: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return unit((rows - self.centre) @ self.matrix)


class LinearDiscriminant:
    """Centre, damp the directions in which images of one class differ, and then stretch those in
    which the classes' means do. Shrinkage keeps directions that no base class happens to use."""

    def __init__(self, rows: np.ndarray, labels: np.ndarray) -> None:
        self.rows, self.labels = rows, labels
        self.means = class_means(rows, labels)
        self.centre = self.means.mean(0)
        self._between: dict[float, Spread] = {}

    @cached_property
    def _within(self) -> Spread:
        return Spread(self.rows - self.means[self.labels])

    def map(self, within: float, between: float) -> LinearMap:
        """The map for these two shrinkages."""
        whitening = self._within.power(-1 / 2, within)
        if within not in self._between:
            self._between[within] = Spread(unit((self.means - self.centre) @ whitening))
        return LinearMap(self.centre, whitening @ self._between[within].power(1 / 4, between))


@dataclass(frozen=True)
class KernelMap:
    landmarks: np.ndarray
    sharpness: float
    linear: LinearMap

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self.linear(_closeness(rows, self.landmarks, self.sharpness))


def _closeness(rows: np.ndarray, landmarks: np.ndarray, sharpness: float) -> np.ndarray:
    exponents = rows @ (sharpness * landmarks.T)
    return np.exp(exponents, out=exponents)


def kernel_discriminant(
    rows: np.ndarray, labels: np.ndarray, sharpness: float = 3.0, shrinkage: float = 0.01
) -> KernelMap:
    """The directions that part the classes in a Gaussian kernel's space, by Nystrom's method."""
    landmarks = rows[np.random.default_rng(0).permutation(len(rows))[:LANDMARKS]]
    lifted = _closeness(rows, landmarks, sharpness)
    centre = lifted.mean(0)
    lifted -= centre
    scatter = (lifted.T @ lifted).astype(np.float64)
    scatter += (shrinkage * scatter.diagonal().mean() + 1e-12) * np.eye(len(scatter))
    root = np.linalg.cholesky(scatter)
    means = solve_triangular(root, class_means(lifted, labels).T, lower=True)
    axes, strengths, _ = np.linalg.svd(means, full_matrices=False)
    kept = (axes * (strengths / max(strengths[0], 1e-30)) ** 1.5)[:, :KERNEL_DIRECTIONS]
    matrix = solve_triangular(root.T, kept).astype(np.float32)
    return KernelMap(landmarks, sharpness, LinearMap(centre, matrix))
