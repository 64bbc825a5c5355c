"""The tasks of any training step, from the seed and the step alone, so resuming needs no state."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cache.draws.sampler import Pool, Sampler, Shape
from headlab.episodes.features import Features
from headlab.metatraining.layers import for_each_class


class Tasks(NamedTuple):
    """B episodes of one size, with their answers."""

    support: Tensor  # [B, S, d], class by class
    labels: Tensor  # [B, S]
    query: Tensor  # [B, Q, d], shuffled
    query_labels: Tensor  # [B, Q]
    classes: Tensor  # [B, ways]: each label's position in the features' class names
    shots: tuple[int, ...]  # of each way, in every episode

    @property
    def means(self) -> Tensor:
        """Of the support's classes, [B, ways, d]."""
        return for_each_class(lambda rows: rows.mean(-2), self.support, self.shots)

    def to(self, device: torch.device) -> "Tasks":
        return Tasks._make([*(tensor.to(device) for tensor in self[:-1]), self.shots])


class TaskSource:
    """Tasks from the `classes` of `features`, with ways and shots up to those of `shape`."""

    def __init__(
        self, features: Features, classes: np.ndarray, shape: Shape, seed: int, augment: bool
    ) -> None:
        self.features, self.classes, self.shape, self.seed = features, classes, shape, seed
        self.views = features.views * augment
        numbers = np.full(len(features.class_names), -1)
        numbers[classes] = np.arange(len(classes))
        groups = features.groups
        groups = None if groups is None else np.unique(groups, return_inverse=True)[1]
        self.pool = Pool.of(numbers[features.labels], groups)

    def apart(self, step: int, tasks: int) -> Tasks:
        """Tasks that share no class: one wide episode, cut up. Fewer, if the classes run out."""
        random, ways, shots = self._sizes(step)
        tasks = min(tasks, len(self.classes) // ways)
        drawn = self._sampler(tasks * ways).draw(step, step + 1)
        by_task = np.argsort(drawn.query_labels[0] // ways, kind="stable").reshape(tasks, -1)
        query, answers = drawn.query[0, by_task], drawn.query_labels[0, by_task] % ways
        return self._gather(random, shots, drawn.support, query, answers, drawn.classes)

    def independent(self, step: int, tasks: int) -> Tasks:
        random, ways, shots = self._sizes(step)
        drawn = self._sampler(ways).draw(step * tasks, (step + 1) * tasks)
        return self._gather(
            random, shots, drawn.support, drawn.query, drawn.query_labels, drawn.classes
        )

    def _sizes(self, step: int) -> tuple[np.random.Generator, int, np.ndarray]:
        """The ways, and each way's shots. Half of the steps are even, as benchmarks are."""
        random, shape = np.random.default_rng([step, self.seed]), self.shape
        ways = int(random.integers(shape.ways, shape.max_ways + 1))
        shots = random.integers(shape.shots, shape.max_shots + 1, ways if step % 2 else 1)
        return random, ways, np.broadcast_to(shots, ways)

    def _sampler(self, ways: int) -> Sampler:
        shape = Shape.balanced(ways, self.shape.max_shots, self.shape.queries)
        return Sampler(self.pool, shape, self.seed)

    def _gather(
        self,
        random: np.random.Generator,
        shots: np.ndarray,
        support: np.ndarray,
        query: np.ndarray,
        answers: np.ndarray,
        classes: np.ndarray,
    ) -> Tasks:
        tasks, ways = len(query), len(shots)
        taken = np.arange(self.shape.max_shots) < shots[:, None]
        arrays = (
            self._rows(random, support.reshape(tasks, ways, -1)[:, taken]),
            np.tile(np.arange(ways).repeat(shots), (tasks, 1)),
            self._rows(random, query),
            answers.astype(np.int64),
            self.classes[classes.reshape(tasks, ways)],
        )
        return Tasks._make([*map(torch.from_numpy, arrays), tuple(shots.tolist())])

    def _rows(self, random: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        """One stored view of each image, the clean one among them."""
        if not self.views:
            return self.features.embeddings[rows]
        views = random.integers(-1, self.views, rows.shape)
        values = self.features.augmented()[views, rows]
        values[views < 0] = self.features.embeddings[rows[views < 0]]
        return values
