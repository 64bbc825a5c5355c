"""Transductive Information Maximization (Boudiaf et al., 2020).

Weights start at the class means. They then move to fit the support, to make each query's label
confident, and to keep the classes equally used.
"""

from typing import Literal

import numpy as np

from cache.options import option
from headlab.contract.head import Head
from headlab.episodes.batch import Batch
from headlab.kernels.buffers import as_rows, pad
from headlab.kernels.infomax import Loss, alternate, descend


class Tim(Head):
    """Maximise the mutual information between the queries and their labels (TIM)."""

    name = "tim"
    transductive = True
    threadsafe = True
    scores_are = "logits"
    solver: Literal["adm", "adam", "adam-cosine"] = option(
        "adm", "The paper's closed-form steps, its gradient descent, or that on cosine logits."
    )
    steps: int | None = option(None, "By default 150, or 1000 for Adam.", least=0, most=100_000)
    temperature: float = option(15.0, "Multiplies the logits.", least=0.01, most=1000)
    cross_entropy: float = option(0.1, "Weight of the support's loss.", least=1e-6, most=1000)
    marginal: float = option(1.0, "Weight of the entropy of the class sizes.", least=0, most=1000)
    conditional: float = option(0.1, "Weight of each query's entropy.", least=0, most=1000)
    rate: float = option(1e-4, "Adam's learning rate.", least=0, most=1)

    def scores(self, batch: Batch) -> np.ndarray:
        loss = Loss(self.temperature, self.cross_entropy, self.marginal, self.conditional)
        truth = np.zeros((len(batch), batch.ways, batch.queries + batch.supports), bool)
        truth[..., batch.queries :] = batch.labels[:, None] == np.arange(batch.ways)[:, None]
        problem = *_queries_then_support(batch), truth, batch.queries, loss
        if self.solver == "adm":
            return batch.as_scores(alternate(*problem, 150 if self.steps is None else self.steps))
        steps, cosine = 1000 if self.steps is None else self.steps, self.solver == "adam-cosine"
        logits = descend(*problem, steps, start=batch.means[0], rate=self.rate, cosine=cosine)
        return batch.as_scores(logits)


def _queries_then_support(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """One table, and each episode's rows in it."""
    if batch.query_table is batch.support_table:
        return batch.query_table.padded, np.hstack([batch.query_rows, batch.support_rows])
    return as_rows(pad(np.hstack([batch.query, batch.support])))
