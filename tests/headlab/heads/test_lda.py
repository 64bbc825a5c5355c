from functools import partial

import numpy as np
import pytest

import headlab
from tests.headlab.heads.comparing import SHAPES, assert_agrees, class_means, episodes_of
from tests.helpers import clusters


def reference(support, labels, query, shrinkage):
    """Whiten explicitly, then project each query on each class's unit direction."""
    means = class_means(support, labels)
    centre, within = means.mean(0), support - means[labels]
    scatter = within.T @ within + 0.3**2 * len(support) * np.cov(means.T, bias=True)
    values, axes = np.linalg.eigh(scatter / (shrinkage * scatter.trace() / len(support)))
    whitening = axes / np.sqrt(1 + values)
    directions = (means - centre) @ whitening
    return (query - centre) @ whitening @ directions.T / np.linalg.norm(directions, axis=1)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("shrinkage", [0.2, 5])
def test_it_equals_explicit_whitening(shape, shrinkage):
    expected = partial(reference, shrinkage=shrinkage)
    assert_agrees(f"lda:shrinkage={shrinkage}", expected, episodes_of(shape))


@pytest.mark.parametrize("each", [2, 30])
def test_it_ignores_a_direction_in_which_classes_only_vary(each):
    raw, labels = clusters(6, each=30 + each, dim=24, noise=0.3)
    raw[0, :, 0] += 8 * np.random.default_rng(0).normal(size=len(labels))
    raw[0, :, 1] += 100  # so that unit length changes little
    episodes = headlab.sample_episodes(headlab.Features(raw, labels), 6, each, episodes=10)
    ours, plain = (headlab.evaluate(head, episodes).accuracy for head in ("lda", "cosine"))
    assert ours > plain + 5
