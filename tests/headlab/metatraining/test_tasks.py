import numpy as np
import pytest

import headlab
from cache.draws.sampler import Shape
from headlab.metatraining.planning import make_plan
from headlab.metatraining.tasks import TaskSource


def numbered(sizes, views=3, **others):
    """Features from which each row's number and view can be read back."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    view, row = np.indices((views, len(labels)))
    return headlab.Features(np.stack([np.ones_like(row), row, view], 2), labels, **others)


def rows_and_views(values):
    return np.rint(np.moveaxis(values[..., 1:].numpy() / values[..., :1].numpy(), -1, 0)).astype(
        int
    )


def source(features, shape, augment=True):
    return TaskSource(features, np.arange(1, len(features.class_names)), shape, 0, augment)


@pytest.mark.parametrize("step", range(4))
def test_a_steps_tasks_share_no_class_or_image_and_are_labelled_rightly(step):
    features = numbered([12] * 14)
    tasks = source(features, Shape(2, 4, 1, 5, 6)).apart(step, 3)
    support, query = rows_and_views(tasks.support)[0], rows_and_views(tasks.query)[0]
    classes = tasks.classes.numpy()
    assert len(set(classes.ravel())) == classes.size and 0 not in classes
    assert len({*support.ravel(), *query.ravel()}) == support.size + query.size
    for rows, labels in ((support, tasks.labels), (query, tasks.query_labels)):
        assert (features.labels[rows] == np.take_along_axis(classes, labels.numpy(), 1)).all()
    assert (np.diff(tasks.query_labels) < 0).any()


def test_ways_and_shots_are_mixed_both_evenly_and_unevenly():
    drawn = source(numbered([12] * 14), Shape(2, 4, 1, 5, 6))
    shots = [np.bincount(drawn.apart(step, 3).labels[0]) for step in range(60)]
    assert {len(each) for each in shots} == {2, 3, 4}
    assert {each[0] for each in shots if len(set(each)) == 1} == {1, 2, 3, 4, 5}
    assert any(len(set(each)) > 1 for each in shots)


@pytest.mark.parametrize(("augment", "views"), [(True, {0, 1, 2}), (False, {0})])
def test_each_image_comes_in_a_random_stored_view(augment, views):
    tasks = source(numbered([12] * 14), Shape.balanced(4, 1, 8), augment).apart(0, 3)
    assert set(rows_and_views(tasks.query)[1].ravel()) == views


def test_a_group_stays_on_one_side():
    features = numbered([12] * 8, groups=np.arange(96) // 4)
    shape = make_plan(features, None, Shape.balanced(3, 2, 15), 2, False).training.shape
    for step in range(5):
        tasks = source(features, shape).apart(step, 2)
        support, query = (rows_and_views(rows)[0].ravel() // 4 for rows in tasks[0:3:2])
        assert not set(support) & set(query)


def test_small_classes_are_left_out_and_small_splits_get_fewer_queries_and_ways():
    plan = make_plan(numbered([1, *[9] * 7]), numbered([9] * 3), Shape.balanced(5, 2, 15), 2, False)
    assert plan.training.classes.tolist() == list(range(1, 8))
    assert plan.training.shape == Shape.balanced(5, 2, 7)
    assert plan.validation.shape == Shape.balanced(3, 2, 7)
    assert "left out: 0." in plan.remarks[0]


def test_base_classes_stand_in_for_a_missing_validation_split_if_they_can_be_spared():
    plan = make_plan(numbered([9] * 20), None, Shape.balanced(5, 1, 3), 2, False)
    assert sorted([*plan.training.classes, *plan.validation.classes]) == list(range(20))
    assert "5 base classes are held out" in plan.remarks[0]
    plan = make_plan(numbered([9] * 7), None, Shape.balanced(5, 1, 3), 2, False)
    assert plan.validation is None and "last step is kept" in plan.remarks[0]
