"""What a scikit-learn worker process runs. It imports little, so that workers start quickly."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import sklearn

Rows = tuple[Path, np.ndarray]  # a table's file, and row numbers in it


def fit_each(
    estimator: Any, support: np.ndarray, labels: np.ndarray, query: np.ndarray
) -> np.ndarray:
    """Scores [B, Q, ways]: probabilities where they agree with `predict`, else one-hot."""
    ways = np.arange(labels.max() + 1)
    scores = np.empty((*query.shape[:2], len(ways)))
    for episode in range(len(scores)):
        # The features were checked at the door, and the options are with the first episode.
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=episode > 0):
            fitted = sklearn.clone(estimator).fit(support[episode], labels[episode])
            chosen = fitted.predict(query[episode])
            scores[episode] = chosen[:, None] == ways
            if hasattr(fitted, "predict_proba"):
                chances = fitted.predict_proba(query[episode])
                agreed = chances.argmax(1) == chosen
                scores[episode, agreed] = chances[agreed]
    return scores


def fit_rows(estimator: Any, support: Rows, labels: np.ndarray, query: Rows) -> np.ndarray:
    return fit_each(estimator, _mapped(support[0])[support[1]], labels, _mapped(query[0])[query[1]])


@lru_cache(maxsize=2)
def _mapped(file: Path) -> np.ndarray:
    return np.asarray(np.load(file, mmap_mode="r"))
