"""TIM, PT-MAP and LaplacianShot against their equations."""

from functools import partial

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import headlab
from headlab.kernels.span import Span
from tests.headlab.heads.comparing import (
    SHAPES,
    assert_agrees,
    awkward_batch,
    class_means,
    episodes_of,
    features,
    one_hot,
    squared_distances,
    unit,
)

every_shape = pytest.mark.parametrize("shape", SHAPES)


def tim_adm(support, labels, query, steps=150, tau=15, lam=0.1, marginal=1, alpha=0.1):
    weights, truth = class_means(support, labels), one_hot(labels)
    for _ in range(steps):
        p_s, p_q = (softmax(-tau / 2 * squared_distances(z, weights), 1) for z in (support, query))
        q = p_q ** (1 + alpha)
        q /= q.sum(0) ** (marginal / (1 + marginal))
        q /= q.sum(1, keepdims=True)
        of_support = truth.T @ support + p_s.sum(0)[:, None] * weights - p_s.T @ support
        of_query = q.T @ query + p_q.sum(0)[:, None] * weights - p_q.T @ query
        a, b = lam / (1 + alpha), len(support) / len(query)
        weights = (a * of_support + b * of_query) / (a * truth.sum(0) + b * q.sum(0))[:, None]
    return -tau / 2 * squared_distances(query, weights)


def tim_adam(support, labels, query, cosine):
    import torch

    weights = torch.tensor(class_means(support, labels), requires_grad=True)
    support, query, labels = torch.tensor(support), torch.tensor(query), torch.tensor(labels).long()

    def logits(rows):
        if cosine:
            return 15 * rows @ (weights / weights.norm(dim=1, keepdim=True)).T
        return -15 / 2 * ((rows[:, None] - weights) ** 2).sum(2)

    # torch.optim would spend seconds importing its compiler.
    mean, square = 0, 0
    for step in range(1, 21):
        p = logits(query).softmax(1)
        loss = 0.3 * torch.nn.functional.cross_entropy(logits(support), labels)
        loss += 0.8 * (p.mean(0) * p.mean(0).log()).sum() - 0.2 * (p * p.log()).sum(1).mean()
        (slope,) = torch.autograd.grad(loss, weights)
        mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope**2
        move = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
        weights.data -= 0.002 * move
    return logits(query).detach().numpy()


def pt_map(support, labels, query, normalise="centred", sharpness=10, steps=4):
    def prepared(rows):
        rows = np.sign(rows) * np.sqrt(abs(rows) + 1e-6)
        rows = rows if normalise == "no" else unit(rows)
        return unit(rows - rows.mean(0)) if normalise == "centred" else rows

    support, query, truth = prepared(support), prepared(query), one_hot(labels)
    centres = class_means(support, labels)
    quota, scalings = len(query) / len(centres), 0
    for _ in range(steps + 1):
        logits, excess = -sharpness * squared_distances(query, centres), 1
        while np.abs(excess).max() > 1e-6:
            plan = np.exp(logits + scalings - (logits + scalings).max(1, keepdims=True))
            plan /= plan.sum(1, keepdims=True)
            excess = np.log(plan.sum(0) / quota)
            scalings -= excess
        given = (plan.T @ query + truth.T @ support) / (plan.sum(0) + truth.sum(0))[:, None]
        centres += 0.2 * (given - centres)
    return plan


def laplacianshot(support, labels, query, neighbours=2, rectify=True, shift=True):
    prototypes = class_means(support, labels)
    if shift:
        query = query + support.mean(0) - query.mean(0)
    if rectify:
        rows = np.r_[support, query]
        cosines = unit(rows) @ unit(prototypes).T
        guesses = np.r_[labels, cosines[len(support) :].argmax(1)]
        for way in range(len(prototypes)):
            prototypes[way] = softmax(cosines[guesses == way, way]) @ rows[guesses == way]
    affinity = np.zeros((len(query), len(query)))
    for row, distances in enumerate(squared_distances(query, query)):
        affinity[row, [j for j in distances.argsort() if j != row][:neighbours]] = 1
    unary = -10 * squared_distances(query, prototypes)
    chances = softmax(unary, 1)
    for _ in range(20):
        chances = softmax(unary + 0.7 * affinity @ chances, 1)
    return chances


def test_the_shapes_reach_both_the_dual_and_the_primal_form():
    table = features().table.padded
    forms = [Span.of(table, np.zeros((1, count), np.int32), 5, 5).dual for count in (20, 72)]
    assert forms == [True, False]


@every_shape
def test_tim_follows_the_closed_form_updates(shape):
    assert_agrees("tim", tim_adm, episodes_of(shape), 5e-3, shift=True)


@every_shape
def test_tim_weighs_its_three_terms_as_asked(shape):
    spec = "tim:steps=7:temperature=9:cross_entropy=0.6:marginal=2:conditional=0.4"
    reference = partial(tim_adm, steps=7, tau=9, lam=0.6, marginal=2, alpha=0.4)
    assert_agrees(spec, reference, episodes_of(shape), 1e-4, shift=True)


@every_shape
@pytest.mark.parametrize("solver", ["adam", "adam-cosine"])
def test_tim_by_adam_follows_automatic_differentiation(shape, solver):
    spec = f"tim:solver={solver}:steps=20:rate=0.002:temperature=15"
    spec += ":cross_entropy=0.3:marginal=0.8:conditional=0.2"
    reference = partial(tim_adam, cosine=solver == "adam-cosine")
    assert_agrees(spec, reference, episodes_of(shape, 2), 1e-3, shift=True)


def test_queries_may_come_from_another_table():
    rows = features().augmented(1)[0]
    other = headlab.Features(rows, features().labels, class_names=features().class_names)
    episodes = episodes_of("1-shot", query_features=other)
    assert_agrees("tim", tim_adm, episodes, 5e-3, shift=True)
    assert_agrees("pt-map:steps=4", pt_map, episodes, 2e-3)


@every_shape
@pytest.mark.parametrize("normalise", ["centred", "unit", "no"])
def test_pt_map_follows_its_algorithm(shape, normalise):
    spec = f"pt-map:steps=4:sharpness=3:normalise={normalise}"
    reference = partial(pt_map, normalise=normalise, sharpness=3)
    assert_agrees(spec, reference, episodes_of(shape), 2e-3)


def test_pt_map_gives_a_far_class_its_share_though_its_kernel_underflows():
    query = unit(np.c_[np.ones(6), np.linspace(0, 0.5, 6)])
    support, labels = np.array([[1.0, 0.0], [-1.0, 0.0]]), np.arange(2)
    head = headlab.as_head("pt-map:steps=0:sharpness=100:normalise=unit")
    scores = head.scores(headlab.Batch.of(support[None], labels[None], query[None]))[0]
    assert logsumexp(-100 * squared_distances(unit(np.sqrt(query)), support[1:])) < -200
    np.testing.assert_allclose(scores.sum(0), 3, rtol=1e-4)
    assert scores.argmax(1).tolist() == [0, 0, 0, 1, 1, 1]


def test_a_transport_that_has_not_converged_is_an_error(monkeypatch):
    monkeypatch.setattr("headlab.kernels.transport.MAX_SWEEPS", 3)
    with pytest.raises(headlab.HeadlabError, match="did not converge"):
        headlab.evaluate("pt-map", episodes_of("1-shot"))


def test_pt_map_refuses_fewer_queries_than_classes():
    _, (support, labels, query) = awkward_batch()
    with pytest.raises(headlab.HeadlabError, match="at least 3, but got 2"):
        headlab.as_head("pt-map").scores(
            headlab.Batch.of(support[None], labels[None], query[None, :2])
        )


@every_shape
@pytest.mark.parametrize(
    "options", [{}, {"neighbours": 11}, {"rectify": False}, {"shift": False}], ids=str
)
def test_laplacianshot_follows_its_bound_updates(shape, options):
    head = headlab.as_head("laplacianshot", **options)
    reference = partial(laplacianshot, **options)
    assert_agrees(head, reference, episodes_of(shape), 1e-4)


@pytest.mark.parametrize("spec", ["tim", "tim:solver=adam", "laplacianshot"])
def test_a_lone_query_is_scored(spec):
    _, (support, labels, query) = awkward_batch()
    scores = headlab.as_head(spec).scores(
        headlab.Batch.of(support[None], labels[None], query[None, :1])
    )
    assert scores.shape == (1, 1, 3) and np.isfinite(scores).all()


@pytest.mark.parametrize("spec", ["tim", "tim:solver=adam-cosine", "pt-map", "laplacianshot"])
def test_identical_rows_give_an_even_answer(spec):
    rows = np.tile(features().embeddings[0], (1, 6, 1))
    scores = headlab.as_head(spec).scores(headlab.Batch.of(rows, np.arange(6)[None] // 2, rows))
    np.testing.assert_allclose(softmax(scores, 2), 1 / 3, atol=1e-3)
