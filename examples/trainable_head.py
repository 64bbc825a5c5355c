"""A torch module that headlab meta-trains: python examples/trainable_head.py STORE"""

import sys

import torch
from torch.nn.functional import normalize, one_hot

import headlab


class Projected(torch.nn.Module):
    """Cosine prototypes after a learned low-rank correction of the features."""

    def __init__(self, dim, rank=32, scale=10.0):
        super().__init__()
        self.correct = torch.nn.Sequential(torch.nn.Linear(dim, rank), torch.nn.Linear(rank, dim))
        self.scale = scale

    def forward(self, support, labels, query):
        support, query = (normalize(rows + self.correct(rows), dim=2) for rows in (support, query))
        prototypes = normalize(one_hot(labels).float().mT @ support, dim=2)
        return self.scale * query @ prototypes.mT


if __name__ == "__main__":
    head = headlab.as_head(Projected, rank=16, steps=300)
    headlab.check_head(head)
    episodes = headlab.sample_episodes(headlab.load(sys.argv[1]), shots=1, episodes=2000)
    print(headlab.compare(["cosine", head], episodes))
