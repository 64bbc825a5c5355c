"""A head with options that learns from the base classes: python examples/batched_head.py STORE"""

import sys

import numpy as np

import headlab


class Standardised(headlab.LinearHead):
    """Nearest class mean, with each feature divided by its spread among the base images."""

    needs_base = True
    floor: float = headlab.option(0.1, "Added to each variance, relative to their mean.", least=0)

    def prepare(self, base, validation):
        variances = base.embeddings.var(axis=0)
        self.precisions = 1 / (variances + self.floor * variances.mean())

    def weights(self, batch):
        members = np.eye(batch.ways)[batch.support_labels].mT  # [B, ways, S]
        means = members @ batch.support / members.sum(axis=2, keepdims=True)
        weights = means * self.precisions
        return weights, -(weights * means).sum(axis=2) / 2


if __name__ == "__main__":
    headlab.check_head(Standardised)
    episodes = headlab.sample_episodes(headlab.load(sys.argv[1]), shots=5, episodes=2000)
    print(headlab.compare(["proto", Standardised(floor=0.1), Standardised(floor=1)], episodes))
