import numpy as np
import pytest

import headlab
from tests.helpers import clusters


def reference(support, labels, query, shrinkage):
    """Whiten explicitly, then project each query on each class's unit direction."""
    support = support.astype(np.float64)
    means = np.stack([support[labels == way].mean(0) for way in np.unique(labels)])
    centre, within = means.mean(0), support - means[labels]
    scatter = within.T @ within + 0.3**2 * len(support) * np.cov(means.T, bias=True)
    values, axes = np.linalg.eigh(scatter / (shrinkage * scatter.trace() / len(support)))
    whitening = axes / np.sqrt(1 + values)
    directions = (means - centre) @ whitening
    return (query - centre) @ whitening @ directions.T / np.linalg.norm(directions, axis=1)


@pytest.mark.parametrize(("shots", "most", "shrinkage"), [(1, 1, 1), (2, 5, 0.2), (10, 20, 5)])
def test_it_matches_explicit_whitening_in_both_forms(shots, most, shrinkage):
    features = headlab.Features(*clusters(each=40))
    episodes = headlab.sample_episodes(features, shots=shots, max_shots=most, episodes=1)
    used = episodes.support[0] >= 0
    support, query = (
        features.embeddings[rows] for rows in (episodes.support[0, used], episodes.query[0])
    )
    labels = episodes.support_labels[0, used]
    batch = headlab.Batch.of(support[None], labels[None], query[None])
    scores = headlab.as_head("lda", shrinkage=shrinkage).scores(batch)[0]
    np.testing.assert_allclose(scores, reference(support, labels, query, shrinkage), atol=1e-5)


@pytest.mark.parametrize("each", [2, 30])
def test_it_ignores_a_direction_in_which_classes_only_vary(each):
    raw, labels = clusters(6, each=30 + each, dim=24, noise=0.3)
    raw[0, :, 0] += 8 * np.random.default_rng(0).normal(size=len(labels))
    raw[0, :, 1] += 100  # so that unit length changes little
    episodes = headlab.sample_episodes(headlab.Features(raw, labels), 6, each, episodes=10)
    ours, plain = (headlab.evaluate(head, episodes).accuracy for head in ("lda", "cosine"))
    assert ours > plain + 5
