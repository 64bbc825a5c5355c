"""Logistic regression on the support (Tian et al., 2020), as scikit-learn defines it."""

import numpy as np

from cache.errors import HeadlabError
from cache.options import option
from headlab.contract.compiled import Augmented, FittedHead
from headlab.contract.head import LinearHead
from headlab.episodes.batch import Batch
from headlab.kernels.buffers import as_rows
from headlab.kernels.logistic import DUAL, OWN_GRAM, PRIMAL, Fit, fit_logistic
from headlab.kernels.products import blend


class LogisticRegression(FittedHead, LinearHead):
    """Multinomial logistic regression with an L2 penalty and a free intercept."""

    name = "lr"
    scores_are = "logits"
    C: float = option(1.0, "Inverse strength of the penalty.", least=1e-6, most=1e5)

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        batch = self.fitted_on(batch)
        support = batch.support_table.padded, batch.support_rows
        if batch.supports > batch.dim:
            weights, biases, converged = self._primal(batch)
        elif batch.has_company:
            shares, biases, converged = self._fit(batch, *as_rows(batch.gram), DUAL)
            weights = blend(shares, *support)
        else:
            weights, biases, converged = self._fit(batch, *support, OWN_GRAM)
        if (
            not converged.all()
        ):  # near-duplicates at a high C ask more digits than a Gram matrix has
            weights[~converged], biases[~converged], _ = self._primal(batch.select(~converged))
        return weights[..., : batch.dim], biases

    def scores(self, batch: Batch) -> np.ndarray:
        fitted = self.fitted_on(batch)
        if fitted.supports > fitted.dim or not self.scores_by_similarity(fitted, fitted.ways):
            return super().scores(batch)
        shares, biases, converged = self._fit(fitted, *as_rows(fitted.gram), DUAL)
        scores = batch.as_scores(blend(shares, *as_rows(fitted.similarities)), biases)
        if not converged.all():
            scores[~converged] = super().scores(batch.select(~converged))
        return scores

    def _primal(self, batch: Batch) -> Fit:
        # Taking out what the rows share leaves all of float32's digits for how they differ.
        support = batch.support_table.padded[batch.support_rows]
        centre = support.mean(1, keepdims=True)
        support -= centre
        fit = self._fit(batch, *as_rows(support), PRIMAL)
        if not fit.converged.all():
            raise HeadlabError(f"Logistic regression did not converge at C={self.C:g}. Lower C.")
        return fit._replace(biases=fit.biases - np.vecdot(fit.weights, centre))

    def _fit(self, batch: Batch, table: np.ndarray, rows: np.ndarray, form: int) -> Fit:
        # Two classes get binary regression, whose one weight vector is the two here subtracted.
        c = self.C / 2 if batch.ways == 2 else self.C
        return fit_logistic(table, rows, batch.labels, batch.ways, c, form)


class AugmentedLogisticRegression(Augmented, LogisticRegression):
    """Logistic regression on augmented views of the support."""

    name = "lr-aug"
