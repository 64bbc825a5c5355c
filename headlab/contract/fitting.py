"""What a scikit-learn worker process runs. It imports little, so that workers start quickly."""

from typing import Any

import numpy as np
import sklearn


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
