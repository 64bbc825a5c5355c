"""Our strongest inductive head: a discriminant embedding from the base classes, tuned for you.

Each image is averaged over its views and embedded on its own; a simple classifier does the rest.
"""

import numpy as np

from cache.errors import HeadlabError
from cache.options import option
from headlab.contract.compiled import KernelHead
from headlab.contract.head import Head, LinearHead
from headlab.contract.spec import as_head
from headlab.episodes.batch import Batch
from headlab.episodes.features import Features
from headlab.tuning.search import choose


class Auto(KernelHead, LinearHead):
    """Learns an embedding from the base classes, and makes its choices on validation."""

    name = "auto"
    views: int = option(5, "Augmented views to average into each image, queries too.", least=0)

    def prepare(self, base: Features | None, validation: Features | None) -> None:
        others = [features.views for features in (base, validation) if features]
        views = min(self.views, *others) if others else self.views
        self.choices, self.embedding = choose(base, validation, self.setting.protocol, views)
        self.classifier: Head = as_head(self.choices.classifier)

    def views_used(self, available: int) -> int:
        """At most: validation may choose none, which `choices` then records."""
        return min(self.views, available)

    def scores(self, batch: Batch) -> np.ndarray:
        return self.classifier.scores(batch.averaged(self.choices.views).mapped(self._embed))

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """They apply to a query's average over its views, made unit length."""
        if self.choices.learned:
            raise HeadlabError(
                "With base classes, auto is not linear in the features: it has no W."
            )
        assert isinstance(self.classifier, LinearHead)
        return self.classifier.weights(batch.averaged(self.choices.views).mapped(self._embed))

    def _embed(self, rows: np.ndarray, norms: np.ndarray) -> np.ndarray:
        return self.embedding(rows)
