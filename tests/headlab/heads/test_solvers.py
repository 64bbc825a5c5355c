"""The solvers against scikit-learn, and the nearest-mean heads against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax
from sklearn.linear_model import Ridge

import headlab
from benchmarks.references import agreement, tight
from headlab.heads import lr, svm
from tests.helpers import clusters

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn", "ignore:::scipy")


@pytest.fixture(scope="module")
def features():
    return headlab.Features(*clusters(classes=12, each=60, dim=40, views=3))


@pytest.mark.parametrize("head", ["lr", "svm", "lr-aug", "svm-aug"])
@pytest.mark.parametrize("c", [0.01, 1, 1000])
def test_labels_are_scikit_learn_s(features, head, c):
    shapes = [(2, 1), (2, 9), (5, 1), (5, 5), (3, 12), (11, 7)]
    draws = [headlab.sample_episodes(features, *shape, 40, episodes=3) for shape in shapes]
    assert np.concatenate([agreement(head, c, episodes) for episodes in draws]).mean() >= 0.999


@pytest.mark.parametrize("head", ["lr", "svm"])
def test_uneven_shots(features, head):
    episodes = headlab.sample_episodes(features, 2, 1, 30, 20, max_ways=7, max_shots=20)
    assert agreement(head, 10, episodes).mean() >= 0.999


@st.composite
def awkward_tasks(draw):
    """Supports with repeated, contradictory, opposite or collinear rows."""
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    ways, dim = draw(st.integers(2, 4)), draw(st.sampled_from([2, 5, 48]))
    labels = np.repeat(np.arange(ways), random.integers(1, 6, ways))
    rows = random.normal(size=(len(labels), dim))
    kind = draw(st.sampled_from(["plain", "repeated", "identical", "collinear", "close"]))
    if kind == "repeated":
        rows = rows[random.integers(max(2, len(rows) // 2), size=len(rows))]
    elif kind != "plain":
        signs = random.choice([-1, 1], (len(rows), 1)) if kind == "collinear" else 1
        rows = rows[0] * signs + 1e-3 * rows * (kind == "close")
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)
    return rows, labels, draw(st.sampled_from([1e-6, 1e-2, 1, 1e3, 1e5]))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(awkward_tasks())
def test_lr_reaches_the_optimum_on_awkward_supports(task):
    rows, labels, c = task
    batch = headlab.Batch.of(rows[None], labels[None], rows[None])
    head, rows = headlab.as_head("lr", C=c), rows.astype(np.float64)
    (weights,), (biases,) = head.weights(batch)
    fitted = tight("lr", c).fit(rows, labels)
    best = fitted.coef_, fitted.intercept_
    if batch.ways == 2:
        best = [np.concatenate([-half, half]) / 2 for half in best]

    def objective(weights, logits):
        loss = -log_softmax(logits, axis=1)[np.arange(len(rows)), labels].sum()
        return c * loss + (weights.astype(np.float64) ** 2).sum() / (1 if batch.ways == 2 else 2)

    optimum = objective(best[0], rows @ best[0].T + best[1])
    for logits in (rows @ weights.T + biases, head.scores(batch)[0].astype(np.float64)):
        assert objective(weights, logits) <= optimum * (1 + 1e-4)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(awkward_tasks())
def test_svm_reaches_the_optimum_on_awkward_supports(task):
    rows, labels, c = task
    c = min(c, 1e3)  # beyond this, libsvm's own float32 kernel makes it no reference
    batch = headlab.Batch.of(rows[None], labels[None], rows[None])
    normals, intercepts = headlab.as_head("svm", C=c).pair_weights(batch)
    rows, signs = rows[labels < 2].astype(np.float64), 1 - 2 * labels[labels < 2]
    fitted = tight("svm", c).set_params(tol=1e-6).fit(rows, signs)

    def objective(normal, intercept):
        return c * (1 - signs * (rows @ normal + intercept)).clip(0).sum() + normal @ normal / 2

    slack = c * len(rows) * 3e-4  # each margin is met to the solver's tolerance
    optimum = objective(fitted.coef_[0], fitted.intercept_[0])
    assert objective(normals[0, 0], intercepts[0, 0]) <= optimum * (1 + 1e-3) + slack


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(awkward_tasks())
def test_ridge_reaches_the_optimum_on_awkward_supports(task):
    rows, labels, c = task
    penalty, batch = (
        np.clip(1 / c, 1e-3, 1e3),
        headlab.Batch.of(rows[None], labels[None], rows[None]),
    )
    scores = headlab.as_head("ridge", penalty=penalty, scale=1).scores(batch)[0]
    wide, targets = np.c_[rows, np.ones(len(rows))], np.eye(batch.ways)[labels]
    expected = Ridge(penalty, fit_intercept=False).fit(wide, targets).predict(wide)
    np.testing.assert_allclose(scores, expected, atol=2e-3)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(awkward_tasks())
def test_metaoptnet_reaches_the_optimum_on_awkward_supports(task):
    rows, labels, c = task
    c = min(c, 3)  # the default; far above it, near-duplicates of two classes give an error
    batch = headlab.Batch.of(rows[None], labels[None], rows[None])
    shares = headlab.as_head("metaoptnet", C=c)._shares(batch)[0, :, : len(rows)].astype(np.float64)
    weights, truth = shares @ rows, np.eye(batch.ways)[labels]
    scores, square = rows @ weights.T, np.square(weights).sum() / 2
    primal = square + c * ((scores + 1 - truth).max(1) - (scores * truth).sum(1)).sum()
    dual = (shares.T * truth).sum() - square  # no weights do better, so the gap bounds our error
    assert abs(primal - dual) <= 3e-4 * c * len(rows)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(awkward_tasks(), st.sampled_from(["svm:C=1e6", "metaoptnet:C=1e4", "lda:shrinkage=1e-3"]))
def test_the_end_of_an_option_s_range_gives_finite_scores_or_says_to_lower_it(task, spec):
    rows, labels, _ = task
    try:
        scores = headlab.as_head(spec).scores(
            headlab.Batch.of(rows[None], labels[None], rows[None])
        )
    except headlab.HeadlabError as error:
        assert "Lower C" in str(error)
    else:
        assert np.isfinite(scores).all()


def test_lr_converges_where_nothing_tells_the_classes_apart():
    rows = 1 + 0.005 * np.random.default_rng(0).normal(size=(1, 80, 2))
    rows /= np.linalg.norm(rows, axis=2, keepdims=True)
    scores = headlab.as_head("lr").scores(headlab.Batch.of(rows, np.arange(80)[None] // 40, rows))
    expected = tight("lr", 1).fit(rows[0], np.arange(80) // 40).decision_function(rows[0])
    np.testing.assert_allclose(scores[0, :, 1] - scores[0, :, 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("module", "solver", "head"), [(lr, "fit_logistic", "lr"), (svm, "fit_pairs", "svm")]
)
def test_a_solver_that_has_not_converged_is_an_error(features, monkeypatch, module, solver, head):
    solve = getattr(module, solver)

    def give_up(*arguments, **settings):
        *answer, converged = solve(*arguments, **settings)
        outcome = (*answer, converged & False)
        return lr.Fit(*outcome) if module is lr else outcome

    monkeypatch.setattr(module, solver, give_up)
    with pytest.raises(headlab.HeadlabError, match=f"{head} failed on episode 0.*did not converge"):
        headlab.evaluate(head, headlab.sample_episodes(features, episodes=3))


def plain_proto(support, labels, query):
    means = np.stack([support[labels == way].mean(0) for way in range(labels.max() + 1)])
    return -((query[:, None] - means) ** 2).sum(2)


def plain_cosine(support, labels, query):
    means = np.stack([support[labels == way].mean(0) for way in range(labels.max() + 1)])
    return query @ means.T / np.linalg.norm(means, axis=1)


def plain_nn(support, labels, query):
    return np.eye(labels.max() + 1)[labels[((query[:, None] - support) ** 2).sum(2).argmin(1)]]


@pytest.mark.parametrize("plain", [plain_proto, plain_cosine, plain_nn])
@pytest.mark.parametrize("protocol", [{}, {"ways": 3, "max_ways": 9, "max_shots": 6}])
def test_nearest_heads_match_their_definitions(features, plain, protocol):
    episodes = headlab.sample_episodes(features, episodes=60, **protocol)
    ours = headlab.evaluate(plain.__name__.removeprefix("plain_"), episodes)
    np.testing.assert_array_equal(ours.predictions, headlab.evaluate(plain, episodes).predictions)


@pytest.mark.parametrize("name", ["lr", "proto", "cosine"])
def test_a_linear_head_s_weights_give_its_scores(features, name):
    episodes = headlab.sample_episodes(features, shots=3, episodes=4)
    query = features.embeddings[episodes.query]
    batch = headlab.Batch.of(features.embeddings[episodes.support], episodes.support_labels, query)
    weights, biases = (head := headlab.as_head(name)).weights(batch)
    np.testing.assert_allclose(query @ weights.mT + biases[:, None], head.scores(batch), atol=1e-5)
