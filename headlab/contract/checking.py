"""`check_head`: experiments that a head which keeps the contract cannot fail."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from cache.errors import HeadlabError
from headlab.contract.head import Head
from headlab.contract.spec import as_heads
from headlab.episodes.batch import Batch
from headlab.episodes.features import Features
from headlab.episodes.sampling import Episodes, as_episodes, sample_episodes
from headlab.episodes.table import Table
from headlab.evaluation.preparing import learns, prepare
from headlab.evaluation.scoring import HeadError, answer

EPISODES = 8
ROUNDING = 0.02  # of the scores' spread: room for bfloat16 and for a solver's tolerance
TIES = 0.01  # the share of queries that a tie, as in a vote, may move by more than that


class ContractError(HeadlabError):
    """A head broke the contract."""


def check_head(head: Any, episodes: Episodes | None = None) -> None:
    """Raise a ContractError that says why, if `head` is anything but what it declares.

    `head` is whatever `evaluate` takes, or a grid. It is prepared and tried on a few of `episodes`,
    or by default on small made-up ones.
    """
    trials = list(_made_up_episodes()) if episodes is None else [as_episodes(episodes)]
    for given, trial in product(as_heads(head), trials):
        try:
            ready = prepare(given, trial)
            _Examination(ready, trial).run()
            if learns(given):
                _Examination(ready, trial).compare_with(prepare(given, trial))
        except ContractError:
            raise
        except Exception as cause:
            where = f"on {trial.protocol} episodes" + (episodes is None) * (
                f" of made-up {trial.features.dim}-d features (to use your own, pass episodes)"
            )
            raise ContractError(HeadError.of(given, where, cause)) from cause


def _made_up_episodes() -> Iterator[Episodes]:
    random = np.random.default_rng(0)

    def features(name: str, classes: int, **others: Any) -> Features:
        labels = np.repeat(np.arange(classes), 24)
        images = 0.7 + random.normal(size=(classes, 24))[labels]
        images += 1.6 * random.normal(size=images.shape)
        views = images + 0.3 * random.normal(size=(3, *images.shape))
        return Features(views, [f"{name} {label:02}" for label in labels], **others)

    novel = features("novel", 10, base=features("base", 64), validation=features("validation", 10))
    for shots in (3, 1):
        yield sample_episodes(novel, shots=shots, queries=10, episodes=EPISODES)


@dataclass(frozen=True)
class _Task:
    """Episodes as places in the examination's table of rows."""

    support: np.ndarray
    labels: np.ndarray
    query: np.ndarray


class _Examination:
    def __init__(self, head: Head, episodes: Episodes) -> None:
        self.head, self.random = head, np.random.default_rng(0)
        draw = episodes.draw(0, EPISODES)
        sizes = np.stack([draw.ways, (draw.support >= 0).sum(1)], axis=1)
        draw = draw.select(np.flatnonzero((sizes == sizes[0]).all(1)))
        self.ways, supports, queries = int(draw.ways[0]), draw.support[0] >= 0, draw.query[0] >= 0
        self.support_values, support = _copied(episodes.features.table, draw.support[:, supports])
        self.query_values, query = _copied(episodes.query_features.table, draw.query[:, queries])
        self.task = _Task(support, draw.support_labels[:, supports], query)
        self.truth = draw.query_labels[:, queries]

    def run(self) -> None:
        head, task = self.head, self.task
        first = self.scores(task)
        self.expect(first, self.scores(task), 1e-5, (
            "gave other scores when asked again. It draws unseeded random numbers, or keeps state "
            "between episodes"
        ))  # fmt: skip
        backwards = _Task(task.support[::-1], task.labels[::-1], task.query[::-1])
        alone = _Task(task.support[-1:], task.labels[-1:], task.query[-1:])
        state = "scores an episode by what came with or before it. It keeps state between episodes"
        self.expect(first, self.scores(backwards)[::-1], ROUNDING, state)
        self.expect(first[-1:], self.scores(alone), ROUNDING, state)
        self.expect(first, self.scores(task), 1e-5, state)
        self.try_query_order(first)
        if not head.transductive:
            self.try_other_queries(first)
        if not head.class_order_dependent:
            self.try_class_order(first)

    def compare_with(self, twin: Head) -> None:
        first = self.scores(self.task)
        self.head = twin
        self.expect(
            first, self.scores(self.task), ROUNDING, "prepares with unseeded random numbers"
        )

    def try_query_order(self, first: np.ndarray) -> None:
        shuffled = self.random.permuted(np.indices(self.truth.shape)[1], axis=1)
        for order in (shuffled, np.argsort(self.truth, axis=1, kind="stable")):
            moved = replace(self.task, query=np.take_along_axis(self.task.query, order, 1))
            expected = np.take_along_axis(first, order[..., None], 1)
            self.expect(
                expected, self.scores(moved), ROUNDING, "depends on the order of the queries"
            )

    def try_other_queries(self, first: np.ndarray) -> None:
        query, kept = self.task.query, max(1, self.task.query.shape[1] // 3)
        crowded = np.hstack([query[:, :kept], np.repeat(query[:, -1:], query.shape[1] - kept, 1)])
        for others in (crowded, query[:, :kept]):
            scores = self.scores(replace(self.task, query=others))
            self.expect(first[:, :kept], scores[:, :kept], ROUNDING, (
                "scores a query by the other queries. If it is meant to, declare it transductive"
            ))  # fmt: skip

    def try_class_order(self, first: np.ndarray) -> None:
        for renaming in (np.roll(np.arange(self.ways), 1), np.arange(self.ways)[::-1]):
            labels = renaming[self.task.labels]
            order = np.argsort(labels, axis=1, kind="stable")
            support, labels = (np.take_along_axis(a, order, 1) for a in (self.task.support, labels))
            renamed = self.scores(_Task(support, labels, self.task.query))
            self.expect(first, renamed[..., renaming], ROUNDING, (
                "depends on the order of the classes. If it is meant to, or breaks many ties by "
                "label, declare it class_order_dependent"
            ))  # fmt: skip

    def scores(self, task: _Task) -> np.ndarray:
        """The head's scores, from tables with no trace of the labels in their row order."""
        tables, rows = [], []
        for (values, norms), places in (
            (self.support_values, task.support),
            (self.query_values, task.query),
        ):
            order = self.random.permutation(values.shape[1])
            tables.append(Table.of(values[:, order], norms[:, order]))
            rows.append(np.argsort(order)[places])
        batch = _WatchedBatch(tables[0], rows[0], task.labels.copy(), tables[1], rows[1], self.ways)
        for array in (batch.support_rows, batch.labels, batch.query_rows):
            batch.watch(array)
        for table in tables:
            batch.watch(table.padded)
        scores = answer(self.head, batch).astype(np.float64)
        if not all(np.array_equal(array, before) for array, before in batch.watched):
            raise ContractError(f"{self.head.label} changes the arrays that it is given.")
        if np.isnan(scores).any() or not np.isfinite(scores.max(-1)).all():
            raise ContractError(f"{self.head.label} gives scores that hold NaN or infinity.")
        return scores

    def expect(
        self, expected: np.ndarray, got: np.ndarray, rounding: float, otherwise: str
    ) -> None:
        # Only differences between a query's scores decide anything.
        expected, got = (scores - scores.max(-1, keepdims=True) for scores in (expected, got))
        spread = -expected[np.isfinite(expected)].mean()
        differs = ~np.isclose(expected, got, rtol=rounding, atol=rounding * spread).all(-1)
        if differs.sum() > np.ceil(TIES * differs.size):
            raise ContractError(
                f"{self.head.label} {otherwise}. The scores of {differs.sum()} of "
                f"{differs.size} queries changed."
            )


class _WatchedBatch(Batch):
    """Remembers every array that it hands out."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.watched: list[tuple[np.ndarray, np.ndarray]] = []

    def watch(self, array: np.ndarray) -> np.ndarray:
        self.watched.append((array, array.copy()))
        return array

    def gathered(self, table: Table, rows: np.ndarray) -> np.ndarray:
        return self.watch(super().gathered(table, rows))

    @property
    def support_labels(self) -> np.ndarray:
        return self.watch(super().support_labels)

    def shared(self, key: object, compute: Any) -> Any:
        value = super().shared(key, compute)
        for part in value if isinstance(value, tuple) else [value]:
            if isinstance(part, np.ndarray):
                self.watch(part)
        return value


def _copied(table: Table, rows: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """All views and norms of these rows, and the rows' places among them."""
    used, places = np.unique(rows, return_inverse=True)
    values = np.concatenate([table.embeddings[None, used], table.augmented()[:, used]])
    return (values, table.norms[:, used]), places.reshape(rows.shape)
