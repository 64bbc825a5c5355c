import numpy as np
import pytest

import headlab
from headlab.contract.spec import as_head
from headlab.episodes.protocol import Protocol
from headlab.tuning.discriminants import LinearDiscriminant, kernel_discriminant, unit
from headlab.tuning.search import choose
from tests.helpers import clusters


def split(name, classes, seed, **others):
    """Classes that differ in eight dimensions, under noise that is strongest in the others."""
    raw, labels = clusters(classes, each=24, dim=24, views=3, noise=0.6, seed=seed)
    raw[..., 8:] = 1 + 1.5 * np.random.default_rng(seed).normal(size=raw[0, :, 8:].shape)
    return headlab.Features(raw, [f"{name} {label}" for label in labels], **others)


@pytest.fixture(scope="module")
def others():
    return {"base": split("base", 30, 1), "validation": split("validation", 4, 2)}


@pytest.mark.parametrize("given", [["base", "validation"], ["base"]])
def test_it_learns_from_the_base_classes_what_matters(others, given):
    features = split("novel", 10, 3, **{name: others[name] for name in given})
    episodes = headlab.sample_episodes(features, 6, 1, episodes=300, max_shots=3)
    baseline = max(headlab.evaluate(name, episodes).accuracy for name in ("cosine", "lr"))
    assert headlab.evaluate("auto:views=0", episodes).accuracy > baseline + 15


def test_its_choices_do_not_depend_on_the_test_classes(others):
    draws = [
        headlab.sample_episodes(split("novel", 6, seed, **others), episodes=5) for seed in (3, 4)
    ]
    first, second = (headlab.evaluate("auto", episodes).head for episodes in draws)
    assert first.choices == second.choices
    rows = others["base"].embeddings
    np.testing.assert_array_equal(first.embedding(rows), second.embedding(rows))


def test_with_no_other_classes_it_is_logistic_regression():
    episodes = headlab.sample_episodes(headlab.Features(*clusters()), episodes=50)
    assert (
        headlab.evaluate("auto", episodes).accuracy
        == headlab.evaluate("lr:C=10", episodes).accuracy
    )


def test_the_linear_map_follows_its_definition(others):
    from scipy.linalg import fractional_matrix_power

    def shrunk(rows, shrinkage, power):
        scatter = rows.T @ rows
        return fractional_matrix_power(
            scatter / scatter.diagonal().mean() + shrinkage * np.eye(24), power
        )

    rows, labels = others["base"].embeddings, others["base"].labels
    means = np.stack([rows[labels == label].mean(0) for label in range(30)])
    whitening = shrunk(rows - means[labels], 0.5, -1 / 2)
    stretching = shrunk(unit((means - means.mean(0)) @ whitening), 2, 1 / 4)
    expected = unit((rows - means.mean(0)) @ whitening @ stretching)
    np.testing.assert_allclose(
        LinearDiscriminant(rows, labels).map(0.5, 2)(rows), expected, atol=1e-4
    )


def test_the_kernel_map_parts_classes_that_no_plane_does():
    rows = unit(np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32))
    labels = (rows[:, 0] * rows[:, 1] > 0).astype(int)
    side = kernel_discriminant(rows[:400], labels[:400])(rows[400:])[:, 0] > 0
    assert abs((side == labels[400:]).mean() - 0.5) > 0.4


@pytest.mark.parametrize("rare", [1, 3])
def test_one_rare_validation_class_does_not_change_the_tuning(rare, others):
    usual = others["validation"]
    rows = np.vstack([usual.embeddings, others["base"].embeddings[:rare]])
    choices = [
        choose(others["base"], validation, Protocol(shots=5), 0)[0]
        for validation in (usual, headlab.Features(rows, [*usual.labels, *[9] * rare]))
    ]
    assert choices[0] == choices[1]


def test_it_says_when_the_validation_classes_are_of_no_use(others, capsys):
    choose(others["base"], split("lone", 1, 2), Protocol(), 0)
    assert "fixed choices" in capsys.readouterr().err


def test_the_record_counts_the_views_that_it_may_average():
    assert [as_head(spec).views_used(3) for spec in ("auto", "auto:views=0")] == [3, 0]
