"""What a scikit-learn worker process runs. It imports little, so that workers start quickly."""

import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import sklearn

Rows = tuple[Path, np.ndarray]  # a table's file, and row numbers in it


def fit_each(
    estimator: Any, support: np.ndarray, labels: np.ndarray, query: np.ndarray, margins: bool
) -> np.ndarray:
    """Scores [B, Q, ways] that follow `predict`, and whose top says how sure it is.

    That is a probability where there is one. Otherwise it is 1, unless `margins` are wanted.
    """
    ways = np.arange(labels.max() + 1)
    scores = np.empty((*query.shape[:2], len(ways)))
    # One shot of many classes looks to scikit-learn like a regression target.
    warnings.filterwarnings("ignore", "The number of unique classes is greater than 50%")
    for episode in range(len(scores)):
        # The features were checked at the door, and the options are with the first episode.
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=episode > 0):
            fitted = sklearn.clone(estimator).fit(support[episode], labels[episode])
            scores[episode] = _scores(fitted, query[episode], ways, margins)
    return scores


def _scores(fitted: Any, query: np.ndarray, ways: np.ndarray, margins: bool) -> np.ndarray:
    chosen = np.asarray(fitted.predict(query))[:, None] == ways
    if np.count_nonzero(chosen) != len(query):
        raise ValueError("it predicts other values than the labels. Is it a classifier?")
    if hasattr(fitted, "predict_proba"):
        chances = fitted.predict_proba(query)
        agreed = chances.argmax(1) == chosen.argmax(1)
        return np.where(agreed[:, None], chances, chosen * np.maximum(chances, 1e-30))
    if margins and hasattr(fitted, "decision_function"):
        values = fitted.decision_function(query)
        tops = np.abs(values) if values.ndim == 1 else values.max(1)
        return tops[:, None] - ~chosen
    return chosen


def fit_rows(
    estimator: Any, support: Rows, labels: np.ndarray, query: Rows, margins: bool
) -> np.ndarray:
    rows = _mapped(support[0])[support[1]], labels, _mapped(query[0])[query[1]]
    return fit_each(estimator, *rows, margins)


@lru_cache(maxsize=2)
def _mapped(file: Path) -> np.ndarray:
    return np.asarray(np.load(file, mmap_mode="r"))
