"""Folds for cross-validation that keep copies of a photo, and given groups, on one side."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

FOLDS = 5
UNTESTED = -1
DISTANCES_AT_ONCE = 2**22
ROUNDING = 1e-5


def near_copies(unit: np.ndarray, share: float) -> np.ndarray:
    """A number for each row [n, d], the same for rows that a chain of close pairs joins.

    Close is a squared distance under `share` of the mean one, so that it suits any backbone.
    """
    centred = unit - unit.mean(0)
    squares = np.square(centred).sum(1)
    reach = max(share, ROUNDING) * 2 * squares.mean()
    sets, step = np.arange(len(unit)), DISTANCES_AT_ONCE // len(unit) + 1
    for start in range(0, len(unit), step):
        part, earlier = slice(start, start + step), slice(start + step)
        distances = squares[part, None] + squares[earlier] - 2 * centred[part] @ centred[earlier].T
        rows, others = np.nonzero(distances <= reach)
        sets = _joined(sets, start + rows, others)
    return sets


def merge(sets: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """`sets`, joined where their rows share one of `groups`."""
    if groups is None:
        return sets
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    return _joined(sets, np.arange(len(sets)), first[group])


def _joined(sets: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    links = coo_array((np.ones(len(rows)), (sets[rows], sets[others])), shape=(sets.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][sets]


def members(sets: np.ndarray) -> list[np.ndarray]:
    """The rows of each set."""
    return np.split(np.argsort(sets, kind="stable"), np.bincount(sets).cumsum()[:-1])


def assign_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's fold. Classes lose rows in step, and one that lies in one fold is UNTESTED."""
    load = np.zeros((labels.max() + 1, FOLDS), np.int64)
    folds = np.empty(len(labels), np.int64)
    for rows in sorted(members(groups), key=len, reverse=True):
        folds[rows] = fold = load[labels[rows]].sum(0).argmin()
        np.add.at(load[:, fold], labels[rows], 1)
    return np.where(np.count_nonzero(load, axis=1)[labels] > 1, folds, UNTESTED)


def counting_groups_once(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Weights that add up to 1 over the rows of each group within a class."""
    _, cell, sizes = np.unique(
        groups.astype(np.int64) * len(labels) + labels, return_inverse=True, return_counts=True
    )
    return 1 / sizes[cell]
