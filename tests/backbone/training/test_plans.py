import numpy as np
import pytest
import torch

from backbone.hardware import Hardware
from backbone.options import TrainOptions
from backbone.training.batches import Batches
from backbone.training.plans import PRESETS, make_plan
from cache.errors import HeadlabError
from cache.layout import Items


def items(classes=64, each=600):
    return Items([], np.repeat(np.arange(classes), each), [f"c{n}" for n in range(classes)])


def plan(base=None, benchmark="cifar-fs", architecture="resnet12", **values):
    return make_plan(TrainOptions(**values), base or items(), benchmark, architecture)


def test_the_defaults_are_the_published_schedules():
    cifar = plan()
    assert cifar.steps == 65 * 600
    assert [cifar.rate(60 * 600 + step, []) for step in (-1, 0)] == pytest.approx([0.05, 0.005])
    assert cifar.dropblock_strength(19_999) == 0.5
    tiered = plan(benchmark="tiered-imagenet")
    rates = [tiered.rate(600 * epoch, []) for epoch in (29, 30, 40, 50)]
    assert tiered.epochs == 60 and rates == pytest.approx([5e-2, 5e-3, 5e-4, 5e-5])
    adam = plan(recipe="shot-free", architecture="conv4")
    assert [adam.rate(step, []) for step in (1999, 2000, 4000)] == [1e-3, 5e-4, 2.5e-4]
    assert plan(recipe="shot-free").schedule == "plateau"
    assert plan(recipe="episodic", benchmark="omniglot").ways == 60
    assert plan(recipe="episodic", train_head="feat").head_rate == 10


def test_a_shortened_run_keeps_the_shape_of_its_schedule():
    full, short = plan(), plan(epochs=6.5)
    for step in range(0, short.steps, 50):
        assert short.rate(step, []) == full.rate(10 * step, [])
        assert short.dropblock_strength(step) == pytest.approx(
            full.dropblock_strength(10 * step + 9)
        )


def test_the_plateau_schedule_halves_after_each_1000_steps_without_gain():
    accuracies = [50, 60, 59, 60, 58, 57, 61, 60]
    curve = [{"step": 500 * (n + 1), "val_accuracy": each} for n, each in enumerate(accuracies)]
    rates = [plan(recipe="shot-free").rate(0, curve[:n]) for n in (3, 4, 5, 6, 8)]
    assert rates == [0.1, 0.05, 0.05, 0.025, 0.025]


@pytest.mark.parametrize("recipe", PRESETS)
def test_every_preset_fits_small_data_and_validates_last(recipe):
    for preset in PRESETS[recipe]:
        made = plan(items(3, 4), recipe=recipe, preset=preset, steps=7, validations=3)
        assert [step for step in range(1, 8) if made.validates_after(step)] == [3, 5, 7]
        assert all(made.rate(step, []) > 0 for step in range(7))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"preset": "quik"}, "Did you mean 'quick'"),
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"recipe": "episodic", "train_ways": 65}, "64 base classes"),
        ({"recipe": "episodic", "train_queries": 600}, "600 would fit.*c0"),
    ],
)
def test_impossible_plans_are_refused(values, message):
    with pytest.raises(HeadlabError, match=message):
        plan(**values)


def test_each_epoch_shows_every_image_once_in_a_new_order():
    base, cpu = items(4, 6), Hardware(torch.device("cpu"), "float32")
    batches = Batches(
        np.zeros((24, 1, 1, 3), np.uint8), base.labels, plan(base, batch_size=8), False, 0, cpu
    )
    first, second = (np.concatenate([batches.rows(step + n) for n in range(3)]) for step in (0, 3))
    assert sorted(first) == sorted(second) == list(range(24)) and (first != second).any()
    assert not torch.equal(batches.at(0).draws, batches.at(1).draws)
