"""Turning class and group names into the numbers that a store keeps."""

from collections.abc import Sequence

import numpy as np

from cache.layout import Items


def number_items(
    ids: Sequence[str], labels: Sequence[str], groups: Sequence[str | None] = ()
) -> Items:
    """Classes and groups are numbered as they first appear. An item in no group is on its own."""
    classes = {name: number for number, name in enumerate(dict.fromkeys(labels))}
    numbers = None
    if any(groups):
        keys = [group or row for row, group in enumerate(groups)]
        known = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        numbers = np.array([known[key] for key in keys], np.int64)
    return Items(
        ids, np.array([classes[name] for name in labels], np.int64), list(classes), numbers
    )
