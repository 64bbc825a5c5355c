"""MetaOptNet's classifier (Lee et al., 2019): one multi-class SVM, with no bias."""

import numpy as np

from cache.errors import HeadlabError
from cache.options import option
from headlab.contract.compiled import FittedHead
from headlab.contract.head import LinearHead
from headlab.episodes.batch import Batch
from headlab.kernels.buffers import as_rows, pad
from headlab.kernels.crammer_singer import fit_shares
from headlab.kernels.products import blend


class MetaOptNet(FittedHead, LinearHead):
    """The Crammer-Singer multi-class SVM, without a bias."""

    name = "metaoptnet"
    C: float = option(3.0, "Cost of a margin violation.", least=1e-6, most=1e4)

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        weights = blend(self._shares(batch), batch.support_table.padded, batch.support_rows)
        return weights[..., : batch.dim], np.zeros(weights.shape[:2], np.float32)

    def scores(self, batch: Batch) -> np.ndarray:
        if not self.scores_by_similarity(batch, batch.ways):
            return super().scores(batch)
        return batch.as_scores(blend(self._shares(batch), *as_rows(batch.similarities)))

    def _shares(self, batch: Batch) -> np.ndarray:
        """What each support image adds to each class's weights, [B, ways, S padded]."""
        dual = batch.supports <= 2 * batch.dim
        rows = as_rows(batch.gram) if dual else (batch.support_table.padded, batch.support_rows)
        shares, converged = fit_shares(*rows, batch.labels, batch.ways, self.C, dual=dual)
        if not converged:
            raise HeadlabError(f"The SVM did not converge at C={self.C:g}. Lower C.")
        return pad(shares.mT)
