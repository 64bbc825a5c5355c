import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import headlab
from headlab.evaluation.preparing import prepare
from tests.helpers import clusters

RAW, LABELS = clusters(classes=4, each=15, views=3, noise=1.0)
X, NAMES = RAW[0], np.array(["ant", "bee", "cat", "dog"])[LABELS]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "settings", [{}, {"head": "lr"}, {"head": "nn"}, {"head": "svm", "calibrate": False}], ids=str
)
def test_it_passes_scikit_learns_estimator_checks(settings):
    results = check_estimator(headlab.FewShotClassifier(**settings))
    assert sum(result["status"] == "passed" for result in results) > 40


def test_it_works_in_a_pipeline_and_a_grid_search():
    pipeline = make_pipeline(PCA(8), headlab.FewShotClassifier())
    assert cross_val_score(pipeline, X, NAMES, cv=3).mean() > 0.9
    grid = {"fewshotclassifier__head": ["cosine", "lr:C=10"]}
    assert set(GridSearchCV(pipeline, grid, cv=2).fit(X, NAMES).predict(X)) == set(NAMES)


@pytest.mark.parametrize("name", ["lr", "lr-aug", "svm", "nn", "proto", "simpleshot"])
def test_it_answers_as_the_head_does_in_an_episode(name, store):
    features = headlab.load(store)
    episodes = headlab.sample_episodes(features, shots=3, episodes=1)
    raw = features.embeddings * features.norms[0][:, None]
    support, others = (
        episodes.support[0],
        {"base": features.base, "validation": features.validation},
    )
    head = prepare(headlab.as_head(name), episodes)
    views = features.augmented()[:, support].swapaxes(0, 1)
    fitted = headlab.FewShotClassifier(head, **others).fit(
        raw[support], episodes.support_labels[0], views
    )
    expected = headlab.evaluate(head, episodes).predictions[0]
    assert fitted.predict(raw[episodes.query[0]]).tolist() == expected.tolist()


def test_a_head_that_learns_gets_its_base_classes(store):
    features = headlab.load(store)
    with pytest.raises(headlab.HeadlabError, match="base classes"):
        headlab.FewShotClassifier("simpleshot").fit(X, NAMES)
    fitted = headlab.FewShotClassifier("auto:views=0", base=features.base).fit(X[::2], NAMES[::2])
    assert fitted.head_.origin.base_classes == tuple(features.base.class_names)
    assert fitted.score(X[1::2], NAMES[1::2]) > 0.8


def test_functions_and_other_classifiers_are_heads(monkeypatch):
    monkeypatch.setattr("headlab.contract.estimators.thread_count", lambda: 1)

    def nearest_mean(support, labels, query):
        return query @ np.stack([support[labels == way].mean(0) for way in np.unique(labels)]).T

    for head in (nearest_mean, KNeighborsClassifier(1)):
        fitted = headlab.FewShotClassifier(head).fit(X[::2], NAMES[::2])
        assert fitted.score(X[1::2], NAMES[1::2]) > 0.8
        assert not hasattr(fitted, "weights_")


def test_its_weights_give_its_decisions():
    fitted = headlab.FewShotClassifier("lr").fit(X, NAMES)
    weights, biases = fitted.weights_
    unit = X / np.linalg.norm(X, axis=1, keepdims=True)
    np.testing.assert_allclose(unit @ weights.T + biases, fitted.decision_function(X), atol=1e-4)


def test_heads_that_cannot_serve_are_refused():
    transductive = headlab.declare(transductive=True)(lambda support, labels, query: query)
    for head, cause in (
        (transductive, "transductive"),
        ("lr-aug", "augmented views"),
        (lambda support, labels, query: np.full((len(query), 4), np.nan), "finite score"),
    ):
        with pytest.raises(headlab.HeadlabError, match=cause):
            headlab.FewShotClassifier(head).fit(X, NAMES)
