"""Logistic regression on the support (Tian et al., 2020), as scikit-learn defines it."""

import numpy as np

from cache.errors import HeadlabError
from cache.options import option
from headlab.contract.compiled import Augmented, FittedHead
from headlab.contract.head import LinearHead
from headlab.episodes.batch import Batch
from headlab.kernels.buffers import as_rows
from headlab.kernels.logistic import fit_logistic
from headlab.kernels.products import blend


class LogisticRegression(FittedHead, LinearHead):
    """Multinomial logistic regression with an L2 penalty and a free intercept."""

    name = "lr"
    scores_are = "logits"
    C: float = option(1.0, "Inverse strength of the penalty.", least=1e-6, most=1e5)

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        batch = self.fitted_on(batch)
        if batch.supports > batch.dim:
            weights, biases = self._primal(batch)
        else:
            shares, biases, converged = self._dual(batch)
            weights = blend(shares, batch.support_table.padded, batch.support_rows)
            if not converged.all():
                weights[~converged], biases[~converged] = self._primal(batch.select(~converged))
        return weights[..., : batch.dim], biases

    def scores(self, batch: Batch) -> np.ndarray:
        fitted = self.fitted_on(batch)
        if fitted.supports > fitted.dim or not self.scores_by_similarity(fitted, fitted.ways):
            return super().scores(batch)
        shares, biases, converged = self._dual(fitted)
        logits = blend(shares, *as_rows(fitted.similarities))
        logits += biases[..., None]
        scores = batch.as_scores(logits)
        if not converged.all():
            scores[~converged] = super().scores(batch.select(~converged))
        return scores

    def _dual(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cheap, but near-duplicate rows at a high C can ask for more digits than it has."""
        return fit_logistic(
            *as_rows(batch.gram), batch.labels, batch.ways, self._c(batch), dual=True
        )

    def _primal(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        # Taking out what the rows share leaves all of float32's digits for how they differ.
        support = batch.support_table.padded[batch.support_rows]
        centre = support.mean(1, keepdims=True)
        support -= centre
        problem = *as_rows(support), batch.labels, batch.ways, self._c(batch)
        weights, biases, converged = fit_logistic(*problem, dual=False)
        if not converged.all():
            raise HeadlabError(f"Logistic regression did not converge at C={self.C:g}. Lower C.")
        return weights, biases - np.vecdot(weights, centre)

    def _c(self, batch: Batch) -> float:
        # Two classes get binary regression, whose one weight vector is the two here subtracted.
        return self.C / 2 if batch.ways == 2 else self.C


class AugmentedLogisticRegression(Augmented, LogisticRegression):
    """Logistic regression on augmented views of the support."""

    name = "lr-aug"
