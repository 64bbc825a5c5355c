import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headlab
from headlab import Batch, HeadlabError
from headlab.episodes.batch import batches_of
from tests.helpers import clusters

SUPPORT, QUERY = np.random.default_rng(0).normal(size=(2, 2, 4, 20))
LABELS = np.array([[1, 0, 1, 0], [0, 1, 1, 1]])
HEADS = (
    "proto cosine nn lr lr-aug svm svm-aug lda ridge metaoptnet dsn matching tim:steps=3 "
    "pt-map:steps=2 laplacianshot"
)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((SUPPORT[0], LABELS[0], QUERY[0]), r"but got \[4, 20\], \[4\], \[4, 20\]"),
        ((SUPPORT, LABELS, QUERY[..., :3]), "Expected support"),
        ((SUPPORT, LABELS, QUERY[:1]), "Expected support"),
        ((SUPPORT, LABELS[:, :3], QUERY), "Expected support"),
        ((SUPPORT, LABELS, QUERY[:, :0]), "Expected support"),
        ((SUPPORT, LABELS + 1, QUERY), "none left out"),
        ((SUPPORT, 2 * LABELS - 1, QUERY), "none left out"),
        ((SUPPORT, 0 * LABELS, QUERY), "none left out"),
        ((SUPPORT, LABELS * [[1], [0]], QUERY), "none left out"),
        ((SUPPORT * np.nan, LABELS, QUERY), "The support has rows .* NaN"),
    ],
)
def test_arrays_that_are_no_episodes_never_reach_a_kernel(parts, message):
    with pytest.raises(HeadlabError, match=message):
        Batch.of(*parts)


def test_rows_of_any_length_are_scored_as_unit_rows():
    head = headlab.as_head("metaoptnet")
    short, long = (head.scores(Batch.of(by * SUPPORT, LABELS, by * QUERY)) for by in (0.25, 4))
    np.testing.assert_array_equal(short, long)


def assert_scored_as_if_alone(spec, episodes):
    head, table = headlab.as_head(spec), episodes.features.table
    for _, batch, _ in batches_of(episodes.whole, table, table):
        alone = [head.scores(batch.select([place])) for place in range(len(batch))]
        batch.has_company = True
        together = head.scores(batch)
        assert np.isfinite(together).all(), spec
        np.testing.assert_array_equal(together, np.concatenate(alone), spec)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    dim=st.sampled_from([1, 2, 15, 16, 17, 128, 129]),
    ways=st.sampled_from([2, 3, 21]),
    shots=st.sampled_from([1, 2, 17]),
    more_shots=st.integers(0, 1),
    queries=st.sampled_from([1, 8]),
    open_ways=st.integers(0, 1),
)
def test_at_any_shape_no_score_depends_on_the_batch(dim, shots, more_shots, **protocol):
    features = headlab.Features(*clusters(22, 26, dim, views=2))
    episodes = headlab.sample_episodes(
        features, shots=shots, max_shots=shots + more_shots, episodes=4, **protocol
    )
    for spec in HEADS.split():
        if spec != "dsn" or dim > shots + more_shots:
            assert_scored_as_if_alone(spec, episodes)


def test_dsn_s_scores_do_not_depend_on_the_lone_images_of_other_episodes():
    features = headlab.Features(*clusters(dim=64, views=2))
    assert_scored_as_if_alone("dsn", headlab.sample_episodes(features, 7, max_shots=4, episodes=40))
