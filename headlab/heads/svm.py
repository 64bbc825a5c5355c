"""A linear SVM on the support, as scikit-learn's `SVC(kernel="linear").predict` defines it."""

import numpy as np

from cache.errors import HeadlabError
from cache.options import option
from headlab.contract.compiled import Augmented, FittedHead
from headlab.episodes.batch import Batch
from headlab.episodes.sampling import Episodes
from headlab.kernels.svm import fit_normals, fit_pairs, normals_of, vote

MAX_NUMBERS = 10**9  # in an episode's Gram matrix, or in its pairs' decisions


class SupportVectorMachine(FittedHead):
    """Linear SVMs, one against one. A class's score is its votes, and a tie goes to the lower."""

    name = "svm"
    C: float = option(1.0, "Cost of a margin violation.", least=1e-6, most=1e6)

    def pair_weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """W [B, pairs, d] and b [B, pairs], positive for the lower class of each pair.

        Pairs run (0, 1), (0, 2), ..., (1, 2), ...
        """
        batch = self.fitted_on(batch)
        support = batch.support_table.padded, batch.support_rows
        if batch.has_company:
            pulls, intercepts = self._converged(*fit_pairs(batch.gram, batch.bounds, self.C))
            normals = normals_of(pulls, *support, batch.bounds)
        else:
            normals, intercepts = self._converged(*fit_normals(*support, batch.bounds, self.C))
        return normals[..., : batch.dim], intercepts

    def scores(self, batch: Batch) -> np.ndarray:
        fitted = self.fitted_on(batch)
        if self.scores_by_similarity(fitted, batch.ways * (batch.ways - 1) // 2):
            pulls, intercepts = self._converged(*fit_pairs(fitted.gram, fitted.bounds, self.C))
            return batch.as_scores(vote(fitted.similarities, intercepts, fitted.bounds, pulls))
        normals, intercepts = self.pair_weights(batch)
        return batch.as_scores(vote(batch.project(normals), intercepts, fitted.bounds))

    def check(self, episodes: Episodes) -> None:
        super().check(episodes)
        shape = episodes.shape
        supports = shape.supports * max(1, self.views_used(episodes.features.views))
        if max(supports**2, shape.max_ways**2 // 2 * shape.query_rows) > MAX_NUMBERS:
            raise HeadlabError(
                f"{self.label} would hold over {MAX_NUMBERS:,} numbers for one {episodes.protocol} "
                "episode. Use lr, or smaller episodes."
            )

    def _converged(
        self, weights: np.ndarray, intercepts: np.ndarray, converged: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        if not converged:
            raise HeadlabError(f"The SVM did not converge at C={self.C:g}. Lower C.")
        return weights, intercepts


class AugmentedSupportVectorMachine(Augmented, SupportVectorMachine):
    """The SVM on augmented views of the support."""

    name = "svm-aug"
