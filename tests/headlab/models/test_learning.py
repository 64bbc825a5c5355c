import numpy as np
import pytest
from scipy.special import softmax

import headlab
from headlab.models.calibration import fit_sharpness
from headlab.models.fitting import Examples
from headlab.models.folds import UNTESTED, assign_folds, merge, near_copies
from headlab.models.learning import learn
from headlab.models.model import familiarity
from headlab.models.review import doubts, summary
from headlab.models.validation import Validation
from tests.helpers import clusters


def learned_from(rows, labels, heads=(), **given):
    features = headlab.Features(rows, labels, **given)
    return features, learn(features, heads, copy_distance=0.05)


def five_of_each(classes=12, **shape):
    """Features of five rows a class, and of the many others."""
    raw, labels = clusters(classes, each=105, **shape)
    first = np.arange(len(labels)) % 105 < 5
    return raw[0, first], labels[first], headlab.Features(raw[0, ~first], labels[~first])


def test_classes_lose_rows_in_step_and_groups_stay_whole():
    labels = np.repeat([0, 1, 2, 3, 4], [5, 5, 1, 3, 4])
    groups = np.array([*range(11), 11, 11, 11, 12, 12, 13, 0])
    folds = assign_folds(labels, groups)
    assert sorted(folds[:5]) == sorted(folds[5:10]) == [0, 1, 2, 3, 4]
    assert set(folds[10:14]) == {UNTESTED}
    assert folds[14] == folds[15] != folds[16] and folds[17] == folds[0]


def test_copies_chain_across_blocks_and_join_given_groups(monkeypatch):
    monkeypatch.setattr("headlab.models.folds.DISTANCES_AT_ONCE", 10)
    rows = np.eye(8, dtype=np.float32)
    rows[4], rows[7] = rows[0] + 0.4 * rows[4], rows[0] + 0.2 * rows[4]
    sets = near_copies(rows, 0.05)
    assert sets[0] == sets[4] == sets[7] and len(set(sets)) == 6
    assert len(set(near_copies(rows, 0))) == 8
    assert len(set(merge(sets, np.array([0, 1, 1, 2, 2, 3, 4, 5])))) == 4


@pytest.mark.parametrize("declared", [False, True])
def test_copies_and_groups_do_not_raise_the_estimate(declared):
    random = np.random.default_rng(0)
    labels, photo = np.repeat(np.arange(4), 40), np.arange(160) // 4
    rows = random.normal(size=(40, 64))[photo] + (0.5 if declared else 0.05) * random.normal(
        size=(160, 64)
    )
    _, learned = learned_from(rows, labels, groups=photo if declared else None)
    low, high = learned.validation.interval
    assert low < 0.25 < high and high - low > 0.2


def test_choosing_among_many_heads_does_not_raise_the_estimate():
    random = np.random.default_rng(0)
    labels = np.arange(20) % 2
    examples = Examples.of(headlab.Features(random.normal(size=(20, 60)), labels))

    def guesser(column):  # right or wrong by luck alone
        return headlab.as_head(lambda _, __, query: query[:, [column, (column + 1) % 60]])

    validation = Validation([guesser(column) for column in range(60)], examples, np.arange(20))
    luckiest = max((trial.predicted == labels).mean() for trial in validation.trials)
    assert luckiest >= 0.7 and validation.accuracy < luckiest - 0.1


def test_a_clearly_better_head_replaces_the_first_and_a_failing_one_is_passed_over():
    rows, labels, _ = five_of_each(noise=1.0)
    poor = headlab.as_head(lambda support, _, query: query[:, :12])
    failing = headlab.as_head(lambda support, _, query: query[:, :12] * np.nan)
    _, learned = learned_from(rows, labels, [poor, failing, headlab.as_head("proto")])
    assert learned.model.head == "proto"


@pytest.mark.parametrize("noise", [1.0, 1.5, 2.0])
def test_confidence_and_the_estimate_match_the_outcome(noise):
    rows, labels, others = five_of_each(20, noise=noise)
    _, learned = learned_from(rows, labels)
    chances = learned.model.probabilities(others.embeddings, others.norms[0])
    accuracy, (low, high) = (chances.argmax(1) == others.labels).mean(), learned.validation.interval
    assert abs(chances.max(1).mean() - accuracy) < 0.06
    assert low <= accuracy <= high


@pytest.mark.parametrize(
    ("each", "least", "most"), [(2, 0.9, 0.998), (5, 0.9, 0.998), (500, 0.998, 1)]
)
def test_certainty_takes_many_photos_without_an_error(each, least, most):
    labels = np.arange(3).repeat(each)
    logits = np.eye(3, dtype=np.float32)[labels]
    sharpness = fit_sharpness(logits, labels, np.ones(len(labels)))
    assert least < softmax(sharpness * logits[0])[0] < most


def test_no_errors_give_no_narrow_interval():
    _, learned = learned_from(*five_of_each(2, noise=0.7)[:2])
    assert learned.validation.accuracy == 1 and learned.validation.interval[0] < 0.7


def test_much_evidence_outweighs_the_usual_sharpness():
    random = np.random.default_rng(0)
    logits = random.normal(size=(5000, 4)).astype(np.float32)
    labels = (2 * logits + random.gumbel(size=logits.shape)).argmax(1)
    assert fit_sharpness(logits, labels, np.ones(5000)) == pytest.approx(2, rel=0.06)


def test_unknown_loses_few_known_photos_and_finds_new_classes():
    rows, labels, others = five_of_each(30, noise=0.7, dim=64)
    model = learned_from(rows[labels < 20], labels[labels < 20])[1].model
    unknown = familiarity(others.embeddings, model.centres) < model.threshold
    assert 0.005 < unknown[others.labels < 20].mean() < 0.1
    assert unknown[others.labels >= 20].mean() > 0.8


def test_one_photo_a_class_gives_a_model_and_no_estimate():
    rows, labels, others = five_of_each(noise=0.5)
    features, learned = learned_from(rows[::5], labels[::5])
    chances = learned.model.probabilities(others.embeddings, others.norms[0])
    assert (chances.argmax(1) == others.labels).mean() > 0.95
    assert "No estimate of accuracy" in summary(features, learned, [])[1]


def test_a_class_of_one_is_recognised_beside_large_ones_and_named_as_untested():
    raw, labels = clusters(3, each=200, noise=0.6)
    features, learned = learned_from(raw[0, :401], labels[:401], class_names=["a", "b", "rare"])
    others = headlab.Features(raw[0, 401:], labels[401:])
    assert (
        learned.model.probabilities(others.embeddings, others.norms[0]).argmax(1) == 2
    ).mean() > 0.9
    assert summary(features, learned, [])[2].endswith("near-copies: rare.")


def test_wrong_labels_and_copies_are_named():
    rows, labels, _ = five_of_each(6, noise=0.7)
    labels[0], rows[11], rows[29] = 3, rows[10] + 0.01, rows[20]
    features, learned = learned_from(rows, labels)
    found = doubts(features, learned)
    assert [(doubt.photo, doubt.looks) for doubt in found if doubt.photo != "29"] == [
        ("0", "mislabelled"),
        ("11", "duplicated"),
    ]
    report = "\n".join(summary(features, learned, found))
    assert "0: looks like 0" in report and "0 and 3: 1" in report
    assert "29: a copy or near-copy of 20, which is labelled 4" in report
