import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import headlab
from headlab import HeadlabError, evaluate, sample_episodes
from headlab.episodes.batch import batches_of
from headlab.evaluation.preparing import prepare
from headlab.evaluation.record import Record
from headlab.evaluation.result import evaluate_all
from headlab.evaluation.scoring import score
from tests.helpers import clusters


@pytest.fixture(scope="module")
def episodes(store):
    return sample_episodes(headlab.load(store), shots=2, episodes=700)


def similarity(support, labels, query):
    return query @ support.T @ np.eye(labels.max() + 1)[labels]


def test_accuracy_and_interval_follow_from_the_predictions(episodes):
    result = evaluate("lr:C=10", episodes)
    each = 100 * (result.predictions == episodes.query_labels).mean(1)
    np.testing.assert_allclose(result.per_episode, each)
    assert result.accuracy == pytest.approx(each.mean())
    assert result.ci95 == pytest.approx(1.96 * each.std(ddof=1) / 700**0.5)


def test_a_head_that_always_ties_scores_chance(episodes):
    assert evaluate(lambda support, labels, query: np.zeros((75, 5)), episodes).accuracy == 20


def test_company_threads_and_ranges_change_no_answer(episodes):
    heads = [
        prepare(headlab.as_head(name), episodes)
        for name in ("lr", "svm", "nn", "lr-aug", "svm-aug")
    ]
    for head, together in zip(heads, score(heads, episodes, threads=3), strict=True):
        ranges = [(0, 512), (512, 700)]
        alone = Record.join([score([head], episodes, *span, threads=1)[0] for span in ranges])
        np.testing.assert_array_equal(alone.predictions, together.predictions)
        np.testing.assert_array_equal(alone.confidence, together.confidence)


def test_a_long_run_keeps_few_answers_and_gives_all_on_demand(episodes, monkeypatch):
    whole = evaluate("cosine", episodes).predictions
    monkeypatch.setattr("headlab.evaluation.record.KEPT_ANSWERS", 75 * 100)
    result = evaluate("cosine", episodes)
    assert len(result.record.predictions) == 100
    np.testing.assert_array_equal(result.predictions, whole)


def test_open_set_auroc_and_confidence_match_their_definitions(store):
    features = headlab.load(store)
    episodes = sample_episodes(features, episodes=5, open_ways=2)
    head = headlab.declare(scores_are="logits")(lambda *episode: similarity(*episode))
    result = evaluate(head, episodes)
    for number, truth in enumerate(episodes.query_labels):
        support, query = (
            features.embeddings[rows[number]] for rows in (episodes.support, episodes.query)
        )
        scores = similarity(support, episodes.support_labels[number], query)
        assert result.record.auroc[number] == pytest.approx(
            100 * roc_auc_score(truth >= 0, scores.max(1))
        )
        assert result.per_episode[number] == pytest.approx(
            100 * (scores.argmax(1) == truth)[truth >= 0].mean()
        )
        np.testing.assert_allclose(
            result.record.confidence[number], softmax(scores, 1).max(1), rtol=1e-5
        )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda scores: 1 / 0, "ZeroDivisionError"),
        (lambda scores: scores.argmax(1), r"expected scores of shape.*\[75, 5\].*\[75\]"),
        (lambda scores: np.where(np.arange(5) == 3, np.nan, scores), "NaN"),
    ],
)
def test_a_failing_head_is_named_with_its_episode_and_spoils_no_other(episodes, fault, message):
    marked = episodes.features.embeddings[episodes.query[613]]

    def shaky(support, labels, query):
        scores = similarity(support, labels, query)
        return fault(scores) if np.array_equal(query, marked) else scores

    failure, result = evaluate_all([headlab.as_head(shaky), headlab.as_head(similarity)], episodes)
    with pytest.raises(HeadlabError, match=f"shaky failed on episode 613: .*{message}"):
        raise failure
    assert result.accuracy == evaluate(similarity, episodes).accuracy


def test_a_head_that_overwrites_its_inputs_harms_no_other(episodes):
    def vandal(support, labels, query):
        support[:], labels[:], query[:] = 0, 0, 0
        return np.zeros((75, 5))

    before = evaluate(similarity, episodes).accuracy
    for batched in (False, True):
        head = headlab.as_head(vandal)
        head.batched = batched
        assert evaluate_all([head, headlab.as_head(similarity)], episodes)[1].accuracy == before


class Centring(headlab.Head):
    needs_base = True

    def prepare(self, base, validation):
        self.centre = base.embeddings.mean(0)

    def scores(self, batch):
        return (batch.query - self.centre) @ (batch.means[0][..., : batch.dim] - self.centre).mT


def test_a_head_is_never_scored_on_classes_that_it_learned_from():
    features = headlab.Features(*clusters(), base=headlab.Features(*clusters(seed=1)))
    with pytest.raises(HeadlabError, match="learns from.*10 classes that it would be scored on"):
        evaluate(Centring, sample_episodes(features))


def test_a_prepared_head_is_bound_to_its_backbone(episodes):
    from dataclasses import replace

    ready = evaluate(Centring, episodes).head
    assert evaluate(ready, episodes).head.centre is ready.centre
    ready.origin = replace(ready.origin, backbone_fingerprint="another")
    with pytest.raises(HeadlabError, match="another backbone"):
        evaluate(ready, episodes)


@pytest.mark.parametrize(
    ("head", "message"), [("lr-aug", "augmented views"), (Centring, "base classes")]
)
def test_what_a_head_lacks_is_named(head, message):
    with pytest.raises(HeadlabError, match=f"needs {message}"):
        evaluate(head, sample_episodes(headlab.Features(*clusters())))


def test_a_head_that_changes_its_base_features_changes_no_others(episodes):
    class Careless(headlab.Head):
        def prepare(self, base, validation):
            for features in (base, validation):
                features.embeddings[:] = features.labels[:] = 0

    sources = episodes.features.base, episodes.features.validation
    prepare(Careless(), episodes)
    assert all(one.embeddings.any(1).all() and one.labels.any() for one in sources)


def test_a_function_may_answer_in_the_same_array_each_time(episodes):
    out = np.empty((75, 5))

    def reusing(support, labels, query):
        out[:] = similarity(support, labels, query)
        return out

    assert evaluate(reusing, episodes).accuracy == evaluate(similarity, episodes).accuracy


def test_a_batch_gives_the_augmented_views_of_its_support(episodes):
    features, draw = episodes.features, episodes.draw(0, 3)
    _, batch, _ = next(batches_of(draw, features.table, features.table))
    expected = features.augmented(2)[:, draw.support].transpose(1, 2, 0, 3)
    np.testing.assert_array_equal(batch.support_views(2), expected)


def test_weights_of_the_wrong_width_never_reach_the_kernel(episodes):
    class Wide(headlab.LinearHead):
        def weights(self, batch):
            return np.ones((len(batch), 5, batch.dim + 1)), np.zeros((len(batch), 5))

    with pytest.raises(HeadlabError, match=r"expected weights of shape \[1, ways, 32\]"):
        evaluate(Wide, episodes)
