import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from cache.draws.sampler import Draw, Pool, Sampler, Shape
from cache.errors import HeadlabError


def labels_of(sizes, seed=0):
    return np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))


def assert_sound(draw, labels, shape):
    for support, support_labels, query, query_labels, classes, ways in zip(*draw, strict=True):
        support_labels, query_labels = support_labels[support >= 0], query_labels[query >= 0]
        support, query, classes = support[support >= 0], query[query >= 0], classes[classes >= 0]
        assert shape.ways <= ways <= shape.max_ways
        assert len(set(classes)) == len(classes) == ways + shape.open_ways
        assert len({*support, *query}) == len(support) + len(query)
        assert len(query) == (ways + shape.open_ways) * shape.queries
        assert (np.diff(support_labels) >= 0).all()
        shots = np.bincount(support_labels, minlength=ways)
        assert shape.shots <= shots.min() <= shots.max() <= shape.max_shots
        assert (labels[support] == classes[support_labels]).all()
        known = query_labels >= 0
        assert (labels[query[known]] == classes[query_labels[known]]).all()
        assert set(labels[query[~known]]) == set(classes[ways:])
        assert shape.dirichlet or (np.bincount(query_labels[known]) == shape.queries).all()


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_shape_gives_sound_episodes(data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    ways, shots = number(2, 5), number(1, 4)
    shape = Shape(
        ways, ways + number(0, 2), shots, shots + number(0, 3), number(1, 4),
        data.draw(st.sampled_from([0.0, 0.01, 2.0])), number(0, 2),
    )  # fmt: skip
    least = shape.max_shots + shape.queries_of_one_class
    classes = shape.max_ways + shape.open_ways + number(0, 2)
    labels = labels_of([least + number(0, 3) for _ in range(classes)])
    groups = np.arange(len(labels)) if number(0, 1) else None
    sampler = Sampler(Pool.of(labels, groups), shape, number(0, 2**63 - 1))
    assert_sound(sampler.draw(0, 12), labels, shape)


@pytest.mark.parametrize("grouped", [False, True])
def test_classes_images_and_query_places_are_uniform(grouped):
    sizes = [8, 11, 13, 20, 9, 30]
    labels = labels_of(sizes)
    pool = Pool.of(labels, np.arange(len(labels)) if grouped else None)
    draw = Sampler(pool, Shape.balanced(3, 2, 4), seed=1).draw(0, 40_000)

    ordered_classes = np.unique(draw.classes, axis=0, return_counts=True)[1]
    assert len(ordered_classes) == 6 * 5 * 4
    tallies = [ordered_classes, *(np.bincount(column) for column in draw.query_labels.T)]
    for rows in (draw.support, draw.query):
        counts = np.bincount(rows.ravel(), minlength=len(labels))
        tallies += [counts[labels == label] for label in range(len(sizes))]
    tallies.append(np.bincount(6 * draw.classes[::2, 0] + draw.classes[1::2, 0]))  # neighbours
    assert min(stats.chisquare(tally).pvalue for tally in tallies) > 0.01 / len(tallies)


@pytest.mark.parametrize("groups", [None, np.arange(200) // 3])
@pytest.mark.parametrize("shape", [Shape.balanced(4, 2, 3), Shape(2, 5, 1, 3, 2, 1.0, 1)])
def test_an_episode_does_not_depend_on_the_block_it_is_drawn_in(shape, groups):
    sampler = Sampler(Pool.of(np.arange(200) // 25, groups), shape, seed=3)
    whole = sampler.draw(0, 100)
    for block in (1, 7):
        parts = [sampler.draw(start, min(start + block, 100)) for start in range(0, 100, block)]
        for field in Draw._fields:
            joined = np.concatenate([getattr(part, field) for part in parts])
            np.testing.assert_array_equal(joined, getattr(whole, field))


def test_seeds_share_no_episode():
    pool, shape = Pool.of(labels_of([30] * 10)), Shape.balanced(5, 1, 5)
    queries = np.concatenate([Sampler(pool, shape, seed).draw(0, 200).query for seed in range(20)])
    assert len(np.unique(queries, axis=0)) == len(queries)


def test_a_seed_keeps_its_episodes_from_release_to_release():
    draw = Sampler(Pool.of(np.arange(40) // 10), Shape.balanced(2, 1, 2), seed=0).draw(5, 6)
    assert (draw.support.tolist(), draw.query.tolist()) == ([[4, 38]], [[1, 6, 36, 37]])


@pytest.mark.parametrize(
    "groups", [np.arange(240) // 5, np.arange(240) % 3], ids=["within", "across"]
)
def test_a_group_stays_on_one_side(groups):
    labels, shape = np.arange(240) // 30, Shape.balanced(4, 5, 8)
    draw = Sampler(Pool.of(labels, groups), shape, seed=0).draw(0, 300)
    assert_sound(draw, labels, shape)
    for support, query in zip(draw.support, draw.query, strict=True):
        assert not set(groups[support]) & set(groups[query])


def test_groups_that_allow_no_episode_are_refused():
    labels = np.arange(60) // 20
    with pytest.raises(HeadlabError, match="one side"):
        Sampler(Pool.of(labels, labels), Shape.balanced(2, 1, 1), seed=0).draw(0, 1)


def test_disjoint_episodes_share_no_image_and_use_nearly_all():
    labels, shape = labels_of([60] * 12), Shape.balanced(3, 1, 4)._replace(disjoint=True)
    draw = Sampler(Pool.of(labels, np.arange(len(labels))), shape, seed=0).draw(0, 1000)
    assert_sound(draw, labels, shape)
    used = np.hstack([draw.support, draw.query]).ravel()
    assert len(set(used)) == len(used) > 0.85 * len(labels)


@pytest.mark.parametrize("concentration", [0.3, 2.0])
def test_unbalanced_queries_follow_the_dirichlet(concentration):
    shape = Shape(5, 5, 1, 1, 60, concentration)
    draw = Sampler(Pool.of(labels_of([310] * 5)), shape, seed=0).draw(0, 6000)
    shares = np.stack([(draw.query_labels == way).mean(1) for way in range(5)])
    np.testing.assert_allclose(shares.mean(1), 0.2, atol=0.012)
    np.testing.assert_allclose(shares.var(1), 0.16 / (5 * concentration + 1), rtol=0.1)
