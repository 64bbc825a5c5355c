"""Closed-form embeddings that stress what tells the base classes apart."""

from dataclasses import dataclass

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


class Scatter:
    """The scatter of some rows about zero, scaled so that its mean eigenvalue is 1."""

    def __init__(self, rows: np.ndarray) -> None:
        count, dim = rows.shape
        if count < dim:  # the other eigenvalues are 0, and those directions stay as they are
            self.axes, roots, _ = np.linalg.svd(rows.T, full_matrices=False)
            values = roots**2
        else:
            values, self.axes = np.linalg.eigh(rows.T @ rows)
        self.values = values.clip(0) / max(values.sum() / dim, 1e-30)

    def power(
        self, exponent: float, shrinkage: float, first: np.ndarray | None = None
    ) -> np.ndarray:
        """`first` @ (1 + scatter / shrinkage) ** exponent. Infinite shrinkage changes nothing."""
        scaled = self.axes * ((1 + self.values / shrinkage) ** exponent - 1)
        if first is None:
            return np.eye(len(scaled), dtype=scaled.dtype) + scaled @ self.axes.T
        return first + first @ scaled @ self.axes.T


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
        self._within = Scatter(rows - self.means[labels])
        self._whitenings: dict[float, tuple[np.ndarray, Scatter]] = {}

    def map(self, within: float, between: float) -> LinearMap:
        """The map for these two shrinkages."""
        if within not in self._whitenings:
            whitening = self._within.power(-1 / 2, within)
            of_means = Scatter(unit((self.means - self.centre) @ whitening))
            self._whitenings[within] = whitening, of_means
        whitening, of_means = self._whitenings[within]
        return LinearMap(self.centre, of_means.power(1 / 4, between, whitening))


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
