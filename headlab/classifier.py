"""Any inductive head as a scikit-learn classifier."""

from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from cache.errors import HeadlabError
from cache.layout import normalise
from headlab.contract.spec import as_heads
from headlab.episodes.features import Features
from headlab.models.fitting import Examples, fit_head, ready
from headlab.models.learning import candidates, learn
from headlab.models.model import Linear

FLOATS = [np.float32, np.float64]


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """A head that is fitted to embeddings [n, d], which it scales to unit length.

    `head` is anything that `headlab.evaluate` takes. A grid is decided by cross-validation, and
    None chooses as the `fit` command does. `calibrate` provides `predict_proba`, at the cost of
    five more fits; without it, the first of several heads is taken. `base` and `validation` are
    the `Features` of other classes, for heads that learn or tune.

    It then has `classes_`, `head_`, and with a linear head `weights_`: W and b, for unit rows.
    """

    def __init__(
        self,
        head: Any = None,
        *,
        calibrate: bool = True,
        base: Features | None = None,
        validation: Features | None = None,
    ) -> None:
        self.head, self.calibrate, self.base, self.validation = head, calibrate, base, validation

    def fit(self, X: Any, y: Any, views: Any = None) -> "FewShotClassifier":
        """`views` [n, views, d] embeds augmented copies of each row, for heads such as lr-aug."""
        X, y = validate_data(self, X, y, dtype=FLOATS)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise HeadlabError("A classifier needs at least 2 classes, but got 1 class.")
        raw = _with_direction(_stacked(X, views))
        features = Features(raw, labels, base=self.base, validation=self.validation)
        features.allow_seen = True  # these labels are positions, and name no base class
        heads = candidates(labels) if self.head is None else as_heads(self.head)
        if self.calibrate:
            learned = learn(features, heads, copy_distance=0)
            self.head_, self._scorer = learned.validation.chosen.head, learned.model.scorer
        else:
            self.head_ = ready(heads[0], features)
            self._scorer = fit_head(self.head_, Examples.of(features))
        return self

    def predict(self, X: Any) -> np.ndarray:
        chosen = self._logits(X).argmax(1)
        return self.classes_[chosen]

    def decision_function(self, X: Any) -> np.ndarray:
        """[n, classes]; for two classes [n], positive for the second."""
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    @available_if(lambda self: self.calibrate)
    def predict_proba(self, X: Any) -> np.ndarray:
        return softmax(self._logits(X), axis=1)

    @property
    def weights_(self) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(self._scorer, Linear):
            raise AttributeError(f"{self.head_.label} is not a linear head, so it has no weights.")
        return self._scorer.weights, self._scorer.biases

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=FLOATS, reset=False)
        unit, norms = normalise(_with_direction(X), "X")
        # In float32, a row's last digits would depend on how many rows come with it.
        return self._scorer.logits(unit.astype(np.float64), norms)


def _stacked(X: np.ndarray, views: Any) -> np.ndarray:
    if views is None:
        return X[None]
    views = check_array(views, allow_nd=True, dtype=FLOATS)
    if views.ndim != 3 or views.shape[::2] != X.shape:
        raise HeadlabError(
            f"Expected views of shape [{len(X)}, views, {X.shape[1]}], but got {list(views.shape)}."
        )
    return np.concatenate([X[None], views.swapaxes(0, 1)])


def _with_direction(rows: np.ndarray) -> np.ndarray:
    """scikit-learn expects a row of zeros to be accepted. It counts as a row of ones."""
    return np.where(rows.any(-1, keepdims=True), rows, 1)
