"""R2D2's classifier (Bertinetto et al., 2019): ridge regression to one-hot targets.

With X the support and a column of ones, W = X.T (X X.T + penalty I)^-1 Y.
"""

import numpy as np

from cache.draws.sampler import Shape
from cache.errors import HeadlabError
from cache.options import option
from cache.progress import say
from headlab.contract.compiled import FittedHead
from headlab.contract.head import LinearHead
from headlab.episodes.batch import Batch, batches_of
from headlab.episodes.features import Features
from headlab.episodes.sampling import sample_episodes
from headlab.kernels.buffers import as_rows, pad
from headlab.kernels.products import blend, gather

SCALES = np.geomspace(1, 1000, 31, dtype=np.float32)
TRIAL_QUERIES = 2000


class Ridge(FittedHead, LinearHead):
    """Ridge regression to one-hot targets, with a bias column (R2D2)."""

    name = "ridge"
    scores_are = "logits"
    penalty: float = option(1.0, "Weight of the squared weights and bias.", least=1e-3, most=1e3)
    scale: float | None = option(
        None, "Multiplies the logits. By default learned on the validation classes.", least=1e-3
    )
    learned_scale = 10.0  # where there is nothing to learn it on

    def prepare(self, base: Features | None, validation: Features | None) -> None:
        """The scale changes no label, so it is the one of least cross-entropy."""
        if self.scale is not None or validation is None:
            return
        protocol, sizes = self.setting.protocol, np.bincount(validation.labels)
        ways = min(int(protocol.ways), len(sizes))
        queries = min(protocol.queries, int(sizes.min()) - protocol.shots)
        count = max(1, TRIAL_QUERIES // (ways * max(queries, protocol.shots)))
        try:
            trials = sample_episodes(validation, ways, protocol.shots, queries, count).whole
        except HeadlabError:
            say(f"The validation classes are too small for {self.label} to learn its scale.")
            return
        ((_, batch, labels),) = batches_of(trials, validation.table, validation.table)
        logits = Ridge(penalty=self.penalty, scale=1.0).scores(batch)
        logits = logits - logits.max(2, keepdims=True)
        true = np.take_along_axis(logits, labels[..., None], 2).mean()
        losses = [np.log(np.exp(scale * logits).sum(2)).mean() - scale * true for scale in SCALES]
        self.learned_scale = float(SCALES[np.argmin(losses)])

    def block_size(self, shape: Shape, dim: int) -> int:
        if shape.supports > dim:
            return 2**20 // (shape.supports * dim + shape.max_ways * shape.query_rows)
        return super().block_size(shape, dim)

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        if batch.supports > batch.dim:
            return self._primal(batch)
        shares = self._shares(batch)
        weights = blend(shares, batch.support_table.padded, batch.support_rows)
        return weights[..., : batch.dim], shares.sum(2)

    def scores(self, batch: Batch) -> np.ndarray:
        if batch.supports > batch.dim or not self.scores_by_similarity(batch, batch.ways):
            return super().scores(batch)
        shares = self._shares(batch)
        return batch.as_scores(blend(shares, *as_rows(batch.similarities)), shares.sum(2))

    def _shares(self, batch: Batch) -> np.ndarray:
        """What each support image adds to each class's weights, [B, ways, S padded]."""
        targets = batch.labels[..., None] == np.arange(batch.ways)
        return pad(self._solve(batch.gram[..., : batch.supports] + np.float64(1), targets))

    def _primal(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        # Products about the mean keep their digits in float32. The mean goes back in float64.
        shots = np.diff(batch.bounds)[..., None]
        sums = np.concatenate([shots * batch.means[0][..., : batch.dim], shots], axis=2)
        mean = sums.sum(1, keepdims=True) / batch.supports
        spread = gather(batch.support_table.padded, batch.support_rows)[..., : batch.dim]
        spread -= mean[..., :-1].astype(np.float32)
        products = batch.supports * mean.mT * mean
        products[:, :-1, :-1] += spread.mT @ spread
        solution = self._solve(products, sums.mT).astype(np.float32)
        return solution[..., :-1], solution[..., -1]

    def _solve(self, products: np.ndarray, targets: np.ndarray) -> np.ndarray:
        np.einsum("bii->bi", products)[:] += self.penalty
        return (self.scale or self.learned_scale) * np.linalg.solve(products, targets).mT
