"""scikit-learn solved to a tight tolerance: what `lr` and `svm` are held to."""

import numpy as np
from sklearn.svm import SVC

import headlab
from headlab.heads.sklearn import logistic_regression


def tight(head: str, c: float):
    if head.startswith("svm"):
        return SVC(kernel="linear", C=c, tol=1e-8)
    return logistic_regression(c, solver="newton-cg", tol=1e-11, max_iter=1000)


def agreement(head: str, c: float, episodes: headlab.Episodes) -> np.ndarray:
    """For each query, whether our label is scikit-learn's."""
    ours = headlab.evaluate(f"{head}:C={c}", episodes).predictions
    features, agreed = episodes.features, []
    for number in range(len(episodes)):
        rows, labels = episodes.support[number], episodes.support_labels[number]
        rows, labels, asked = rows[rows >= 0], labels[rows >= 0], episodes.query[number]
        support = features.embeddings[rows]
        if head.endswith("-aug"):
            views = features.augmented(min(5, features.views))
            support, labels = np.concatenate(views[:, rows]), np.tile(labels, len(views))
        fitted = tight(head, c).fit(support.astype(np.float64), labels)
        theirs = fitted.predict(features.embeddings[asked[asked >= 0]].astype(np.float64))
        agreed.append(ours[number, asked >= 0] == theirs)
    return np.concatenate(agreed)
