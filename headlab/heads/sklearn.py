"""scikit-learn's own LR and SVM, as most papers run them."""

import inspect
from typing import Any

from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from cache.options import option
from headlab.contract.estimators import EstimatorHead


def logistic_regression(c: float, **settings: Any) -> LogisticRegression:
    """Inverse penalty `c`, in either generation of scikit-learn."""
    if "alpha" in inspect.signature(LogisticRegression).parameters:
        return LogisticRegression(alpha=1 / c, **settings)
    return LogisticRegression(C=c, **settings)


class SklearnLogisticRegression(EstimatorHead):
    """scikit-learn's LogisticRegression, on all cores."""

    name = "sklearn-lr"
    scores_are = "probabilities"
    C: float = option(1.0, "Inverse strength of the penalty.", least=1e-12)
    tol: float = option(1e-4, "The solver's tolerance.", least=0)

    def estimator(self) -> Any:
        return logistic_regression(self.C, tol=self.tol, max_iter=10_000)


class SklearnSupportVectorMachine(EstimatorHead):
    """scikit-learn's SVC with a linear kernel, on all cores."""

    name = "sklearn-svm"
    class_order_dependent = True  # tied votes go to the lower class, and only the winner shows
    C: float = option(1.0, "Cost of a margin violation.", least=1e-12)
    tol: float = option(1e-3, "The solver's tolerance.", least=1e-15)

    def estimator(self) -> Any:
        return SVC(kernel="linear", C=self.C, tol=self.tol)
