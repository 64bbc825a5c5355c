"""Setting a head beside a plain float64 function of one episode."""

from functools import cache

import numpy as np

import headlab
from headlab.episodes.batch import batches_of
from headlab.evaluation.preparing import prepare
from tests.helpers import clusters

SHAPES = {
    "1-shot": {},
    "uneven": {"ways": 2, "max_ways": 7, "max_shots": 6, "queries": 5, "dirichlet": 2.0},
    "many ways": {"ways": 18, "shots": 2, "queries": 3},
    "primal": {"ways": 4, "shots": 22, "queries": 18},
}


@cache
def features(dim=27):
    """Signed features in a dimension that fills no whole register."""

    def split(name, classes, seed, **others):
        raw, labels = clusters(classes, each=60, dim=dim, views=3, seed=seed)
        return headlab.Features(raw, [f"{name} {label:02}" for label in labels], **others)

    return split("novel", 20, 0, base=split("base", 20, 1), validation=split("validation", 8, 2))


def episodes_of(shape, count=3, **others):
    return headlab.sample_episodes(features(), episodes=count, **SHAPES[shape], **others)


def batches(episodes):
    tables = episodes.features.table, episodes.query_features.table
    return [batch for _, batch, _ in batches_of(episodes.whole, *tables)]


def assert_agrees(spec, reference, episodes, tolerance=2e-5, rows=None, shift=False):
    """`reference(support, labels, query)` gets `rows`, by default the embeddings.

    With `shift`, only the differences between a query's scores are compared.
    """
    head = prepare(headlab.as_head(spec), episodes)
    sources = episodes.features, episodes.query_features
    supports, queries = (np.float64(s.embeddings if rows is None else rows) for s in sources)
    for batch in batches(episodes):
        parts = head.scores(batch), batch.support_rows, batch.labels, batch.query_rows
        for scores, support, labels, query in zip(*parts, strict=True):
            expected = reference(supports[support], labels, queries[query])
            if shift:
                scores, expected = (s - s.mean(1, keepdims=True) for s in (scores, expected))
            np.testing.assert_allclose(scores, expected, atol=tolerance, rtol=0)


def awkward_batch(shots=4):
    """One episode with a repeated image, one under two labels, and a nearly collinear class."""
    rows = unit(np.random.default_rng(0).normal(1, 1, (3 * shots + 6, 10)))
    rows[1], rows[shots] = rows[0], rows[2]
    rows[2 * shots + 2] = unit(rows[2 * shots] + rows[2 * shots + 1])
    rows[-1] = rows[-2] = rows[0]
    support, labels, query = rows[: 3 * shots], np.repeat(range(3), shots), rows[3 * shots :]
    return headlab.Batch.of(support[None], labels[None], query[None]), (support, labels, query)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def one_hot(labels):
    return np.eye(labels.max() + 1)[labels]


def class_means(support, labels):
    return np.stack([support[labels == way].mean(0) for way in range(labels.max() + 1)])


def squared_distances(rows, centres):
    return ((rows[:, None] - centres) ** 2).sum(2)


def centred_on_base(raw=lambda split: split.embeddings * split.norms[0, :, None]):
    return unit(raw(features()) - raw(features().base).mean(0, dtype=np.float64))
