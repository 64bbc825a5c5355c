import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

import headlab
from headlab.contract.head import Setting
from headlab.evaluation.preparing import prepare
from headlab.metatraining.tasks import TaskSource
from headlab.shotfree.solving import METRIC_STEPS
from tests.headlab.heads.comparing import (
    assert_agrees,
    awkward_batch,
    batches,
    class_means,
    episodes_of,
    features,
    one_hot,
    unit,
)

QUICK = "steps=20:validations=1:val_episodes=50:learning_rate=0.01"


def trained(options, shape="1-shot"):
    head = prepare(headlab.as_head(f"shot-free:{QUICK}:{options}"), episodes_of(shape))
    assert head.training_curve[1]["val_accuracy"] > head.training_curve[0]["val_accuracy"]
    metric = np.float64(head.network.metric.detach())
    return head, lambda rows: unit(rows @ metric.T)


def loss(z, labels, identities, scale):
    return -log_softmax(scale * z @ unit(identities).T, axis=1)[np.arange(len(z)), labels].sum()


def equation_11(z, labels, scale):
    start = unit(class_means(z, labels))

    def objective(flat):
        c = flat.reshape(start.shape)
        value = loss(z, labels, c, scale)
        slope = scale * (softmax(scale * z @ unit(c).T, axis=1) - one_hot(labels)).T @ z
        slope -= (slope * unit(c)).sum(1, keepdims=True) * unit(c)
        return np.log(value), (slope / np.linalg.norm(c, axis=1, keepdims=True)).ravel() / value

    stop = {"ftol": 1e-15, "gtol": 1e-9}
    found = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=stop)
    return unit(found.x.reshape(start.shape))


@pytest.mark.parametrize("options", ["width=1", "width=2", "width=2:identity_map=lift"])
def test_by_default_it_takes_the_cosine_to_each_mean_under_the_trained_metric(options):
    head, embed = trained(options)

    def reference(support, labels, query):
        return head.learned_scale * embed(query) @ unit(class_means(embed(support), labels)).T

    assert_agrees(head, reference, episodes_of("uneven"))


@pytest.mark.parametrize("shape", ["1-shot", "uneven", "primal"])
def test_implicit_identities_solve_equation_11(shape):
    head, embed = trained("fit=identities")

    def reference(support, labels, query):
        identities = equation_11(embed(support), labels, head.learned_scale)
        return head.learned_scale * embed(query) @ identities.T

    assert_agrees(head, reference, episodes_of(shape), tolerance=0.02)


def test_the_metric_descends_equation_10():
    head, embed = trained("fit=metric:adaptation=0.5")
    scale = head.learned_scale

    def reference(support, labels, query):
        support, query, metric = embed(support), embed(query), np.eye(27)
        c = equation_11(support, labels, scale)
        first = loss(support, labels, c, scale)
        for _ in range(METRIC_STEPS):
            w = torch.tensor(metric, requires_grad=True)
            logits = (
                scale
                * torch.nn.functional.normalize(torch.tensor(support) @ w.T)
                @ torch.tensor(c).T
            )
            torch.nn.functional.cross_entropy(logits, torch.tensor(labels).long()).backward()
            metric = metric - 0.5 / METRIC_STEPS * (w.grad / w.grad.norm()).numpy()
            c = equation_11(unit(support @ metric.T), labels, scale)
        assert loss(unit(support @ metric.T), labels, c, scale) < 0.8 * first
        return scale * unit(query @ metric.T) @ c.T

    assert_agrees(head, reference, episodes_of("uneven", count=2), tolerance=0.02)


@pytest.mark.parametrize("options", ["width=2", "width=2:identity_map=lift"])
def test_the_loss_is_over_the_episodes_identities_with_an_entropy_term(options):
    head, embed = trained(f"{options}:dropout=0:entropy_weight=0.5")
    tasks = TaskSource(features().base, np.arange(20), episodes_of("1-shot").shape, 0, False).apart(
        0, 1
    )
    identities = head.network.identities.detach().numpy()[tasks.classes[0]]
    assert identities.shape == (5, 54)
    if head.identity_map == "project":
        identities = identities @ head.network.narrowing.detach().numpy().T
    z, labels = (
        embed(np.vstack([tasks.support[0], tasks.query[0]])),
        np.hstack([tasks.labels[0], tasks.query_labels[0]]),
    )
    p = softmax(head.learned_scale * z @ unit(identities).T, axis=1)
    expected = (loss(z, labels, identities, head.learned_scale) - 0.5 * (p * np.log(p)).sum()) / 80
    assert head.loss(head.network, tasks).item() == pytest.approx(expected, rel=1e-4)


def test_one_training_serves_all_ways_shots_and_fits(tmp_path):
    for fit, shape in (("means", "1-shot"), ("metric", "uneven"), ("identities", "many ways")):
        prepare(
            headlab.as_head(f"shot-free:{QUICK}:fit={fit}"), episodes_of(shape), folder=tmp_path
        )
    assert len(list(tmp_path.iterdir())) == 1


def test_a_shot_free_backbone_brings_its_scale_and_needs_no_training():
    head = headlab.as_head("shot-free")
    head.setting = Setting(dim=27, extras={"shot_free_scale": np.float32(17)})
    head.prepare(features().base, None)
    [batch] = batches(episodes_of("primal"))
    assert not head.training_curve
    np.testing.assert_allclose(
        head.scores(batch), 17 * headlab.as_head("cosine").scores(batch), 1e-5
    )


@pytest.mark.parametrize("fit", ["identities", "metric"])
@pytest.mark.parametrize("scale", [1, 10, 100])
def test_repeated_and_contradictory_images_are_solved_too(fit, scale):
    head, (batch, (support, labels, _)) = (
        headlab.as_head("shot-free", fit=fit, scale=scale),
        awkward_batch(),
    )
    head.prepare(None, None)
    scores = head.scores(headlab.Batch.of(support[None], labels[None], support[None]))[0]
    reached = -log_softmax(scores, axis=1)[np.arange(12), labels].sum()
    assert reached < loss(support, labels, class_means(support, labels), scale)
    assert np.isfinite(head.scores(batch)).all()


@pytest.mark.parametrize("fit", ["identities", "metric"])
def test_the_solvers_keep_the_contract(fit):
    headlab.check_head(f"shot-free:{QUICK}:fit={fit}", episodes_of("many ways", count=4))
