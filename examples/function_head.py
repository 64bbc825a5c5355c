"""A head as a plain function: python examples/function_head.py STORE"""

import sys

import numpy as np

import headlab


def centred(support, labels, query, strength=1.0):
    """Nearest class mean by angle, as seen from the middle of the support."""
    centre = strength * support.mean(axis=0)
    means = np.stack([support[labels == way].mean(axis=0) for way in np.unique(labels)]) - centre
    return (query - centre) @ means.T / np.linalg.norm(means, axis=1)


if __name__ == "__main__":
    headlab.check_head(centred)
    episodes = headlab.sample_episodes(headlab.load(sys.argv[1]), shots=1, episodes=2000)
    print(headlab.compare(["cosine", "lr", centred], episodes))
