"""PT-MAP (Hu, Gripon and Pateux, 2021).

A power transform makes each class more nearly Gaussian. Optimal transport then shares the queries
equally among the classes, and each centre moves part of the way to the mean of what it was given.
"""

from typing import Literal

import numpy as np

from cache.errors import HeadlabError
from cache.options import option
from headlab.contract.head import Head
from headlab.episodes.batch import Batch
from headlab.kernels.buffers import as_rows
from headlab.kernels.products import class_means, dots
from headlab.kernels.transport import centred, transport


class PtMap(Head):
    """A power transform, then class centres by optimal transport. Assumes balanced queries."""

    name = "pt-map"
    transductive = True
    threadsafe = True
    scores_are = "probabilities"
    power: float = option(0.5, "Exponent of each feature, whose sign is kept.", least=0.01, most=2)
    normalise: Literal["centred", "unit", "no"] = option(
        "centred", "After the power: unit length, and again about the support's or queries' mean."
    )
    sharpness: float = option(10.0, "Multiplies the squared distances.", least=0.01, most=100)
    rate: float = option(0.2, "How far a centre moves in a round.", least=0, most=1)
    steps: int = option(20, "Rounds of moving the centres.", least=0, most=10_000)

    def scores(self, batch: Batch) -> np.ndarray:
        if batch.queries < batch.ways:
            raise HeadlabError(
                f"{self.label} shares the queries equally among the classes, so it needs at least "
                f"{batch.ways}, but got {batch.queries}."
            )
        powered = batch.mapped(self.powered)
        support = powered.support_table.padded, batch.support_rows
        query = powered.query_table.padded, batch.query_rows
        if self.normalise == "centred":
            support, query = as_rows(centred(*support)), as_rows(centred(*query))
        similarities = dots(*as_rows(class_means(*support, batch.bounds)[0]), *query)
        plans, converged = transport(
            similarities, np.diff(batch.bounds), *query, self.sharpness, self.rate, self.steps
        )
        if not converged:
            raise HeadlabError(
                f"Sinkhorn's scaling did not converge at sharpness={self.sharpness:g}. Lower it."
            )
        return batch.as_scores(plans)

    def powered(self, rows: np.ndarray, norms: np.ndarray) -> np.ndarray:
        powered = (np.abs(rows) + 1e-6) ** self.power
        np.negative(powered, out=powered, where=rows < 0)
        if self.normalise != "no":
            powered /= np.sqrt(np.vecdot(powered, powered))[:, None]
        return powered
