"""Ridge, MetaOptNet, DSN, Matching, SimpleShot and EASY against plain references."""

from functools import partial

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

import headlab
from headlab.evaluation.preparing import prepare
from tests.headlab.heads.comparing import (
    SHAPES,
    assert_agrees,
    awkward_batch,
    batches,
    centred_on_base,
    class_means,
    episodes_of,
    features,
    one_hot,
    squared_distances,
)

every_shape = pytest.mark.parametrize("shape", SHAPES)


def ridge(support, labels, query, penalty):
    support, query = (np.c_[rows, np.ones(len(rows))] for rows in (support, query))
    return Ridge(penalty, fit_intercept=False).fit(support, one_hot(labels)).predict(query)


def crammer_singer(support, labels, query, c):
    settings = {"fit_intercept": False, "tol": 1e-9, "max_iter": 10**6, "random_state": 0}
    scores = LinearSVC(multi_class="crammer_singer", C=c, **settings).fit(support, labels)
    scores = scores.decision_function(query)
    return scores if scores.ndim == 2 else np.c_[-scores, scores] / 2


def subspaces(support, labels, query):
    scores = []
    for way, mean in enumerate(class_means(support, labels)):
        _, lengths, axes = np.linalg.svd(support[labels == way] - mean, full_matrices=False)
        axes, offsets = axes[lengths > 1e-6], query - mean
        scores.append(-((offsets - offsets @ axes.T @ axes) ** 2).sum(1))
    return np.stack(scores, axis=1)


def nearest_mean(support, labels, query):
    return -squared_distances(query, class_means(support, labels))


@every_shape
@pytest.mark.parametrize("penalty", [0.01, 1, 1000])
def test_ridge_equals_scikit_learn(shape, penalty):
    spec = f"ridge:penalty={penalty}:scale=1"
    assert_agrees(spec, partial(ridge, penalty=penalty), episodes_of(shape), 1e-4)


def test_ridge_learns_a_scale_that_beats_half_and_double_of_it():
    episodes = headlab.sample_episodes(features().validation, episodes=60)
    head = prepare(headlab.as_head("ridge"), episodes_of("1-shot"))
    logits, truth = head.scores(batches(episodes)[0]), episodes.query_labels[..., None]
    fits = [np.take_along_axis(log_softmax(k * logits, 2), truth, 2).mean() for k in (0.5, 1, 2)]
    assert np.argmax(fits) == 1


def test_ridge_runs_where_the_validation_classes_are_absent_or_too_small(capsys):
    rows, labels = features().embeddings, features().labels
    small = headlab.Features(rows[:4], ["a", "a", "b", "b"])
    for validation in (None, small):
        novel = headlab.Features(rows, labels, validation=validation)
        episodes = headlab.sample_episodes(novel, shots=3, episodes=4)
        chosen = [
            headlab.evaluate(spec, episodes).predictions for spec in ("ridge", "ridge:scale=1")
        ]
        np.testing.assert_array_equal(*chosen)
    assert "too small" in capsys.readouterr().err


@every_shape
@pytest.mark.parametrize("c", [1e-6, 0.1, 10])
def test_metaoptnet_equals_liblinear(shape, c):
    # At a tiny C, liblinear's own absolute tolerance is the limit.
    tolerance = min(c * 2e-2, 1e-3) if c < 0.1 else 1e-3
    assert_agrees(f"metaoptnet:C={c}", partial(crammer_singer, c=c), episodes_of(shape), tolerance)


@pytest.mark.parametrize(
    ("spec", "reference"),
    [
        ("ridge:penalty=0.001:scale=1", partial(ridge, penalty=0.001)),
        ("metaoptnet:C=1000", partial(crammer_singer, c=1000)),
        ("dsn", subspaces),
    ],
)
def test_repeated_and_contradictory_rows_are_solved(spec, reference):
    batch, episode = awkward_batch()
    np.testing.assert_allclose(
        headlab.as_head(spec).scores(batch)[0], reference(*episode), atol=5e-3
    )


def test_an_svm_that_has_not_converged_is_an_error(monkeypatch):
    monkeypatch.setattr("headlab.kernels.crammer_singer.MAX_SWEEPS", 2)
    with pytest.raises(headlab.HeadlabError, match="did not converge"):
        headlab.evaluate("metaoptnet:C=100", episodes_of("primal"))


@every_shape
@pytest.mark.parametrize("spec", ["ridge", "metaoptnet"])
def test_weights_and_biases_give_the_scores(spec, shape):
    head = headlab.as_head(spec)
    for batch in batches(episodes_of(shape)):
        weights, biases = head.weights(batch)
        expected = batch.query @ weights.mT + biases[:, None]
        np.testing.assert_allclose(head.scores(batch), expected, atol=1e-4)


@every_shape
def test_dsn_is_the_distance_to_each_class_with_a_second_view_for_single_images(shape):
    def reference(support, labels, query):
        single = np.bincount(labels)[labels] == 1
        clean, second = support[:, 0], support[single, 1]
        return subspaces(np.r_[clean, second], np.r_[labels, labels[single]], query[:, 0])

    both = np.stack([features().embeddings, features().augmented(1)[0]], axis=1)
    assert_agrees("dsn", reference, episodes_of(shape), rows=both)


def test_dsn_refuses_what_has_no_subspace():
    bare = headlab.Features(features().embeddings, features().labels)
    with pytest.raises(headlab.HeadlabError, match="needs augmented views"):
        headlab.evaluate("dsn", headlab.sample_episodes(bare, episodes=2))
    with pytest.raises(headlab.HeadlabError, match="28 shots in 27 dimensions"):
        headlab.evaluate("dsn", headlab.sample_episodes(bare, shots=28, episodes=2))


@every_shape
@pytest.mark.parametrize("scale", [1, 300])
def test_matching_sums_attention_by_class(shape, scale):
    def reference(support, labels, query):
        return softmax(scale * query @ support.T, axis=1) @ one_hot(labels)

    assert_agrees(f"matching:scale={scale}", reference, episodes_of(shape), 1e-4)


@every_shape
def test_simpleshot_centres_raw_features_on_the_base_classes(shape):
    assert_agrees("simpleshot", nearest_mean, episodes_of(shape), rows=centred_on_base())


@pytest.mark.parametrize("views", [1, 30])
def test_easy_averages_the_views_first(views):
    def raw(split):
        return np.r_[split.embeddings[None], split.augmented()[:views]].mean(0) * split.norms[:1].T

    spec, episodes = f"easy:views={views}", episodes_of("uneven")
    assert_agrees(spec, nearest_mean, episodes, rows=centred_on_base(raw))


@pytest.mark.parametrize("spec", ["simpleshot", "easy"])
def test_centring_refuses_missing_or_foreign_base_classes(spec):
    views = np.r_[features().embeddings[None], features().augmented()]
    for base, message in ((None, "needs base classes"), (features(8).base, "8 dimensions")):
        with pytest.raises(headlab.HeadlabError, match=message):
            novel = headlab.Features(views, features().labels, base=base)
            headlab.evaluate(spec, headlab.sample_episodes(novel, episodes=2))
