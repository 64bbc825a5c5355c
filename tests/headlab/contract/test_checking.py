import itertools

import numpy as np
import pytest

import headlab
from cache.options import options_of
from headlab import check_head, declare
from headlab.contract.checking import ContractError
from headlab.contract.registry import built_in_heads


def honest(support, labels, query):
    return query @ support.T @ np.eye(labels.max() + 1)[labels]


@pytest.mark.parametrize("name", built_in_heads())
def test_every_built_in_head_keeps_the_contract(name):
    kind = built_in_heads()[name]
    brief = {"steps": 20, "width": 32} if kind.needs_base else {}
    assert (
        check_head(
            headlab.as_head(name, **{k: v for k, v in brief.items() if k in options_of(kind)})
        )
        is None
    )


def expects_sorted_queries(support, labels, query):
    ways = labels.max() + 1
    return (
        honest(support, labels, query)
        + 0.1 * np.eye(ways)[np.arange(len(query)) * ways // len(query)]
    )


def centres_on_the_queries(support, labels, query):
    return honest(support - query.mean(0), labels, query - query.mean(0))


def favours_the_first_class(support, labels, query):
    return honest(support, labels, query) + 0.05 * (np.arange(labels.max() + 1) == 0)


def scribbles_on_the_queries(support, labels, query):
    query *= 2
    return honest(support, labels, query)


def scribbles_on_the_labels(support, labels, query):
    scores = honest(support, labels, query)
    labels += 1
    return scores


def is_noisy(support, labels, query):
    scores = honest(support, labels, query)
    return scores + 1e-3 * np.random.default_rng().normal(size=scores.shape)


def remembering():
    seen = []

    def head(support, labels, query):
        seen.append(support.mean(0))
        return honest(support, labels, query - np.mean(seen[-2:], 0))

    return head


def counting():
    calls = itertools.count()
    return lambda support, labels, query: honest(support, labels, query) * (1 + next(calls))


@declare(batched=True)
def pools_the_batch(support, labels, query):
    centre = support.mean((0, 1))
    return (query - centre) @ (support - centre).mT @ np.eye(5)[labels]


class ReadsRowNumbers(headlab.Head):
    def scores(self, batch):
        gaps = abs(batch.query_rows[:, :, None] - batch.support_rows[:, None])
        return -gaps @ np.eye(batch.ways)[batch.support_labels]


class PreparesAtRandom(headlab.Head):
    def prepare(self, base, validation):
        self.weights = np.random.default_rng().uniform(size=base.dim)

    def scores(self, batch):
        return (
            (batch.query * self.weights)
            @ batch.support.mT
            @ np.eye(batch.ways)[batch.support_labels]
        )


class SpoilsSharedWork(headlab.Head):
    def scores(self, batch):
        similarities = batch.similarities
        similarities *= 2
        return batch.as_scores(similarities[:, : batch.ways])


@pytest.mark.parametrize(
    ("cheat", "message"),
    [
        (expects_sorted_queries, "order of the queries"),
        (centres_on_the_queries, "by the other queries"),
        (favours_the_first_class, "order of the classes"),
        (scribbles_on_the_queries, "changes the arrays"),
        (scribbles_on_the_labels, "changes the arrays"),
        (SpoilsSharedWork, "changes the arrays"),
        (is_noisy, "unseeded random"),
        (PreparesAtRandom, "prepares with unseeded"),
        (remembering(), "keeps state"),
        (counting(), "keeps state"),
        (pools_the_batch, "keeps state"),
        (ReadsRowNumbers, "asked again"),
        (lambda support, labels, query: query @ support.T, "expected scores of shape"),
        (lambda *episode: honest(*episode) * np.nan, "NaN"),
    ],
)
def test_a_cheat_is_caught_and_explained(cheat, message):
    with pytest.raises(ContractError, match=message):
        check_head(cheat)


def test_what_a_head_declares_is_allowed_and_no_more():
    def declared(function, **traits):
        return declare(**traits)(lambda *episode: function(*episode))

    assert check_head(declared(centres_on_the_queries, transductive=True)) is None
    assert check_head(declared(favours_the_first_class, class_order_dependent=True)) is None
    with pytest.raises(ContractError, match="order of the queries"):
        check_head(declared(expects_sorted_queries, transductive=True))


def test_ties_and_seeded_noise_pass(store):
    def seeded(support, labels, query):
        projection = np.random.default_rng(0).normal(size=(support.shape[1], 8))
        return honest(support @ projection, labels, query @ projection)

    episodes = headlab.sample_episodes(headlab.load(store), max_shots=2, max_ways=6)
    for head in (seeded, lambda *episode: honest(*episode).round(1)):
        assert check_head(head) is None
        assert check_head(head, episodes) is None


def test_each_cell_of_a_grid_is_checked():
    with pytest.raises(ContractError, match="centring=1 scores a query by the other queries"):
        check_head(f"{__name__}:centred:centring=0,1")


def centred(support, labels, query, centring):
    return honest(support, labels, query - centring * query.mean(0))


def test_a_head_of_fixed_width_is_told_to_bring_its_own_episodes(store):
    def fixed(support, labels, query):
        return honest(support @ np.eye(32), labels, query)

    with pytest.raises(ContractError, match="24-d features .* pass episodes"):
        check_head(fixed)
    with pytest.raises(headlab.HeadlabError, match="sample_episodes, but got Features"):
        check_head(fixed, headlab.load(store))


def test_ridge_keeps_the_contract_with_more_support_than_dimensions(store):
    assert check_head("ridge", headlab.sample_episodes(headlab.load(store), shots=8)) is None
