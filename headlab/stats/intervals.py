"""The uncertainty of a mean accuracy, or of a paired difference, from each of its sources."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit


class Spread(NamedTuple):
    """A standard error and its degrees of freedom. NaN where the data cannot give one."""

    error: float = np.nan
    freedom: float = np.nan

    @property
    def ci95(self) -> float:
        return float(stdtrit(self.freedom, 0.975) * self.error)

    def p_value(self, mean: float) -> float:
        """Two-sided, for a true mean of zero."""
        if self.error == 0:
            return float(mean == 0)
        return float(2 * stdtr(self.freedom, -abs(mean) / self.error))


def over_draws(values: np.ndarray) -> Spread:
    """For independent draws, such as a store's episodes or a head's training seeds."""
    count = len(values)
    return Spread(values.std(ddof=1) / np.sqrt(count), count - 1) if count > 1 else Spread()


def over_classes(values: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> Spread:
    """For the mean over new classes: a jackknife that leaves out one class's episodes at a time.

    Class c is in `counts[c]` of the episodes, whose `values` add up to `sums[c]`.
    """
    episodes, classes = len(values), len(counts)
    if counts.max() >= episodes:
        return Spread()
    without = (values.sum() - sums) / (episodes - counts)
    jackknife = (classes - 1) * without.var()
    # An episode is left out with each of its classes, so the noise of drawing it is in there
    # about `ways` times over. It belongs there once.
    of_episodes = values.var(ddof=1) / episodes
    noise = of_episodes * (classes - 1) * np.mean(counts / (episodes - counts))
    # What remains may be small by chance. Cutting it off at zero covers only 90% with few
    # episodes, so it is bent towards zero over the scale of its own error.
    excess = jackknife - noise
    variance = of_episodes + (excess + np.hypot(excess, 2 * noise / np.sqrt(classes - 1))) / 2
    return Spread(np.sqrt(variance), min(int(np.count_nonzero(counts)), episodes) - 1)


def over_images(values: np.ndarray, classes: np.ndarray) -> Spread:
    """For the mean over new images of the same classes, from episodes that share no image.

    `classes` is [episodes, ways], padded with -1. Episodes that use up a store use its classes
    more evenly than free draws would, so easy and hard classes count only as far as it is uneven.
    """
    episodes = len(values)
    present = np.unique(classes[classes >= 0])
    if episodes < 2 * len(present):  # too few to tell a class's effect from its images'
        return over_draws(values)
    member = (classes[..., None] == present).any(1)
    design = np.column_stack([member, np.ones(episodes)])
    effects, _, rank, _ = np.linalg.lstsq(design, values, rcond=1e-9)
    residual = np.square(values - design @ effects).sum() / (episodes - rank)
    counts = member.sum(0)
    if_free = counts.mean() * (1 - counts.mean() / episodes)
    unevenness = counts.var() / if_free if if_free else 0
    explained = max(values.var(ddof=1) - residual, 0)
    return Spread(np.sqrt((residual + unevenness * explained) / episodes), episodes - rank)


def between_seeds(ours: np.ndarray, theirs: np.ndarray) -> Spread:
    """Welch's, for the difference of two heads' means. One that ran once is taken as it stands."""
    spreads = [over_draws(runs) for runs in (ours, theirs) if len(runs) > 1]
    variance = sum(spread.error**2 for spread in spreads)
    if not variance:
        return spreads[0] if spreads else Spread()
    return Spread(variance**0.5, variance**2 / sum(one.error**4 / one.freedom for one in spreads))


def holm(p_values: Sequence[float | None]) -> np.ndarray:
    """Adjusted so that the chance of any false finding among them is at most the level chosen."""
    given = np.asarray(p_values, float)
    order = np.argsort(given)[: np.count_nonzero(~np.isnan(given))]
    adjusted = np.full(len(given), np.nan)
    adjusted[order] = np.maximum.accumulate(given[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
