"""Whether two backbones' rows show the same images, where no ids say so.

Joining different images of a class would pass off two examples as one, and raise the accuracy.
"""

import numpy as np

from cache.errors import HeadlabError
from cache.store import Store

CLASSES, ROWS_A_CLASS = 100, 60  # that are looked at
FEWEST_PAIRS = 2000  # with which unrelated rows correlate by 0.02 or so
LEAST_CORRELATION = 0.1


def row_ids(split: str, count: int) -> list[str]:
    """The ids of imported rows that came with none."""
    return [f"{split}/{row}" for row in range(count)]


def require_same_images(first: Store, other: Store, split: str, labels: np.ndarray) -> None:
    """Images of a class that look alike to one backbone tend to look alike to another."""
    members = (np.flatnonzero(labels == label)[:ROWS_A_CLASS] for label in range(CLASSES))
    classes = [rows for rows in members if len(rows) >= 5]
    if sum(len(rows) * (len(rows) - 1) // 2 for rows in classes) < FEWEST_PAIRS:
        return
    likenesses = [_likenesses(store.embeddings(split), classes) for store in (first, other)]
    if np.corrcoef(likenesses)[0, 1] < LEAST_CORRELATION:
        raise HeadlabError(
            f"{first.name} and {other.name} have no ids, and their {split} rows do not seem to be "
            "the same images in the same order. Import both with an `ids` column."
        )


def _likenesses(embeddings: np.ndarray, classes: list[np.ndarray]) -> np.ndarray:
    """The cosine of each pair in a class, about that class's mean, less the class's average."""
    found = []
    for rows in classes:
        offsets = embeddings[rows] - embeddings[rows].mean(0)
        offsets /= np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), 1e-20)
        cosines = (offsets @ offsets.T)[np.triu_indices(len(rows), 1)]
        found.append(cosines - cosines.mean())
    return np.concatenate(found)
