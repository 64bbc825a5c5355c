"""Each kind of 95% interval covers what it claims to, by simulation through the real pipeline."""

import numpy as np
import pytest

import headlab
from headlab.evaluation.result import ci95, evaluate_all
from headlab.stats.intervals import between_seeds, over_classes, over_draws, over_images
from headlab.stats.summary import class_totals

DIM, TRIALS = 16, 400
# Three standard errors of the simulation on either side of 95%.
ABOUT_95 = pytest.approx(95, abs=3.3)


def new_classes(random, count):
    """Centres and spreads: some classes are tight and easy, and some lie close to each other."""
    return 1 + random.normal(size=(count, DIM)), random.uniform(0.6, 1.8, (count, 1))


def new_images(random, classes, each):
    centres, spreads = classes
    labels = np.arange(len(centres)).repeat(each)
    noise = random.standard_normal((len(labels), DIM), np.float32)
    return headlab.Features(centres[labels] + spreads[labels] * noise, labels)


def outcomes(features, count, seed, **protocol):
    """Each episode's accuracy of one head, and its lead over another."""
    episodes = headlab.sample_episodes(features, 5, 3, 5, count, seed, **protocol)
    heads = [headlab.as_head(name) for name in ("cosine", "nn")]
    ours, theirs = (result.per_episode for result in evaluate_all(heads, episodes))
    return episodes, np.array([ours, ours - theirs])


def coverage(trials, truth):
    """Percent, for accuracy and difference. `trials` are pairs of means and half-widths."""
    means, half_widths = np.array(trials).transpose(1, 0, 2)
    percent = 100 * (np.abs(means - truth) <= half_widths).mean(0)
    print(f"covered {percent[0]:.1f}% of accuracies and {percent[1]:.1f}% of differences")
    return percent.tolist()


def test_the_interval_over_episodes_covers_this_stores_mean():
    random = np.random.default_rng(0)
    _, values = outcomes(new_images(random, new_classes(random, 20), 40), 200 * 1000, seed=0)
    runs = values.reshape(2, 1000, 200).transpose(1, 0, 2)
    trials = [(run.mean(1), [ci95(run[0]), over_draws(run[1]).ci95]) for run in runs]
    assert coverage(trials, values.mean(1)) == [ABOUT_95] * 2


@pytest.mark.parametrize(("classes", "count"), [(20, 1000), (20, 200), (300, 500)])
def test_the_interval_over_classes_covers_the_mean_over_new_classes(classes, count):
    random = np.random.default_rng(1)
    trials, customary = [], []
    for seed in range(TRIALS):
        features = new_images(random, new_classes(random, classes), 20)
        episodes, values = outcomes(features, count, seed)
        sums, counts = class_totals(values, episodes)
        spreads = [over_classes(*pair, counts) for pair in zip(values, sums, strict=True)]
        trials.append((values.mean(1), [spread.ci95 for spread in spreads]))
        customary.append((values.mean(1), [ci95(series) for series in values]))
    truth = outcomes(new_images(random, new_classes(random, 50_000), 8), 100_000, 0)[1].mean(1)
    assert coverage(trials, truth) == [ABOUT_95] * 2
    assert coverage(customary, truth)[0] < 80


@pytest.mark.parametrize("count", [45, 90], ids=["half of the images", "nearly all"])
def test_disjoint_episodes_cover_the_mean_over_new_images_of_the_same_classes(count):
    random = np.random.default_rng(2)
    classes, trials = new_classes(random, 20), []
    for seed in range(TRIALS):
        episodes, values = outcomes(new_images(random, classes, 200), count, seed, disjoint=True)
        spreads = [over_images(series, episodes.classes) for series in values]
        trials.append((values.mean(1), [spread.ci95 for spread in spreads]))
    truth = outcomes(new_images(random, classes, 5000), 100_000, 0)[1].mean(1)
    assert coverage(trials, truth) == [ABOUT_95] * 2


def test_the_interval_over_seeds_covers_the_mean_over_trainings():
    random = np.random.default_rng(3)
    trials = []
    for _ in range(2000):
        ours, theirs = random.normal(61, 0.4, 3), random.normal(60, 0.2, 3)
        half_widths = [over_draws(ours).ci95, between_seeds(ours, theirs).ci95]
        trials.append(([ours.mean(), ours.mean() - theirs.mean()], half_widths))
    assert coverage(trials, [61, 1]) == [ABOUT_95] * 2
