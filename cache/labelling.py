"""Turning class and group names into the numbers that a store keeps."""

from collections.abc import Sequence

import numpy as np

from cache.draws.groups import group_numbers
from cache.layout import Items


def number_items(
    ids: Sequence[str], labels: Sequence[str], groups: Sequence[str | None] = ()
) -> Items:
    """Classes are numbered as they first appear, and groups alike in every store."""
    classes = {name: number for number, name in enumerate(dict.fromkeys(labels))}
    numbers = np.array([classes[name] for name in labels], np.int64)
    return Items(ids, numbers, list(classes), group_numbers(groups, ids))
