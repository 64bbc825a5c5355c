"""Heads as one would write them in batched float32 torch, with our default constants.

Each takes `support` [B, S, d], its one-hot `truth` [B, S, ways] and `query` [B, Q, d], and
returns scores [B, Q, ways]. All classes have the same shots.
"""

import torch
from torch.nn.functional import normalize, one_hot, pad

TIM_STEPS = 20  # for both sides: at 150, the largest episodes take many seconds each
SVM_STEPS = 50


def _means(support, truth):
    return truth.mT @ support / truth.sum(1)[..., None]


def _closeness(rows, centres):
    return 2 * rows @ centres.mT - centres.square().sum(2)[:, None]


def nearest_mean(support, truth, query):
    return _closeness(query, _means(support, truth))


def matching(support, truth, query):
    return (10 * query @ support.mT).softmax(2) @ truth


def ridge(support, truth, query):
    support = pad(support, (0, 1), value=1)
    identity = torch.eye(min(support.shape[1:]))
    if support.shape[1] <= support.shape[2]:
        weights = support.mT @ torch.linalg.solve(support @ support.mT + identity, truth)
    else:
        weights = torch.linalg.solve(support.mT @ support + identity, support.mT @ truth)
    return query @ weights[:, :-1] + weights[:, -1:]


def metaoptnet(support, truth, query, c=3.0):
    """Accelerated projected gradient on the dual. It stops early, which flatters it."""
    gram = support @ support.mT if support.shape[1] <= support.shape[2] else None
    pace = 1 / (support @ support.sum(1)[..., None]).amax(1, keepdim=True)
    shares = ahead = torch.zeros_like(truth)
    ranks = torch.arange(1, truth.shape[2] + 1)
    for step in range(SVM_STEPS):
        scores = support @ (support.mT @ ahead) if gram is None else gram @ ahead
        slack = c * truth - ahead + pace * (scores - truth)
        level = ((slack.sort(2, descending=True).values.cumsum(2) - c) / ranks).amax(2, True)
        before, shares = shares, c * truth - (slack - level).relu()
        ahead = shares + step / (step + 3) * (shares - before)
    return query @ (support.mT @ shares)


def dsn(support, truth, query):
    classes = support.unflatten(1, (truth.shape[2], -1))
    means = classes.mean(2)
    axes = torch.linalg.qr((classes[:, :, 1:] - means[:, :, None]).mT).Q.mT
    along = (query @ axes.flatten(1, 2).mT).unflatten(2, axes.shape[1:3])
    along -= (axes * means[:, :, None]).sum(3)[:, None]
    return _closeness(query, means) + along.square().sum(3)


def tim(support, truth, query):
    weights, rows, supports = _means(support, truth), torch.cat([support, query], 1), len(truth[0])
    counts = torch.full((rows.shape[1], 1), 1.1 / query.shape[1])
    counts[:supports] = 0.1 / supports
    for _ in range(TIM_STEPS):
        chances = (7.5 * _closeness(rows, weights)).softmax(2)
        sharp = chances[:, supports:] ** 1.1
        guesses = normalize(sharp / sharp.sum(1, keepdim=True).sqrt(), 1, 2)
        targets, chances = counts * torch.cat([truth, guesses], 1), counts * chances
        weights = (targets - chances).mT @ rows + chances.sum(1)[..., None] * weights
        weights /= targets.sum(1)[..., None]
    return _closeness(query, weights)


def pt_map(support, truth, query):
    support, query = (normalize(rows - rows.mean(1, True), dim=2) for rows in (support, query))
    sums, shots = truth.mT @ support, truth.sum(1)[..., None]
    centres, quota = sums / shots, query.shape[1] / truth.shape[2]
    scalings = torch.ones_like(truth[:, :1])
    for _ in range(21):
        kernel = (10 * _closeness(query, centres)).softmax(2)
        for _ in range(100):
            by_query = 1 / (kernel @ scalings.mT)
            before, scalings = scalings, quota / (by_query.mT @ kernel)
            if (scalings / before - 1).abs().max() < 1e-5:
                break
        plan = kernel * by_query * scalings
        centres = centres.lerp((sums + plan.mT @ query) / (shots + quota), 0.2)
    return plan


def laplacianshot(support, truth, query):
    others = (query @ query.mT - 3 * torch.eye(query.shape[1])).topk(2).indices.flatten(1)
    query = query + support.mean(1, True) - query.mean(1, True)
    rows, supports, ways = torch.cat([support, query], 1), *truth.shape[1:]
    cosines = normalize(rows, dim=2) @ normalize(_means(support, truth), dim=2).mT
    guesses = torch.cat([truth, one_hot(cosines[:, supports:].argmax(2), ways)], 1)
    closeness = 10 * _closeness(query, _means(rows, guesses * cosines.exp()))
    chances = closeness.softmax(2)
    for _ in range(20):
        theirs = chances.gather(1, others[..., None].expand(-1, -1, ways))
        chances = (closeness + 0.7 * (theirs[:, ::2] + theirs[:, 1::2])).softmax(2)
    return chances
