"""Cross-validating heads, choosing one, and estimating the accuracy of that whole procedure."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import betaincinv, softmax

from cache.errors import HeadlabError
from cache.progress import say
from headlab.contract.head import Head
from headlab.models.calibration import USUAL_SHARPNESS, fit_sharpness
from headlab.models.fitting import Examples, fit_head
from headlab.models.folds import UNTESTED, assign_folds, counting_groups_once
from headlab.models.model import Scorer, familiarity


@dataclass(frozen=True)
class Trial:
    """How one head did on each tested row while that row was held out."""

    head: Head
    sharpness: float
    predicted: np.ndarray
    confidence: np.ndarray  # in that prediction
    belief: np.ndarray  # in the row's own label
    loss: np.ndarray  # Brier's, which one wrong label cannot dominate


class Validation:
    """Heads tried on the same folds. `rows` are the tested ones, and other arrays follow them."""

    def __init__(self, heads: Sequence[Head], examples: Examples, groups: np.ndarray) -> None:
        self._examples, self._all_folds = examples, assign_folds(examples.labels, groups)
        self.rows = np.flatnonzero(self._all_folds != UNTESTED)
        self.labels, self.folds = examples.labels[self.rows], self._all_folds[self.rows]
        self.weights = counting_groups_once(examples.labels, groups)[self.rows]
        self.trials = [self._try(heads[0])]
        for rival in heads[1:]:
            try:
                self.trials.append(self._try(rival))
            except HeadlabError as error:
                say(f"Leaving {rival.label} out of the choice. {error}")
        self.chosen = self._choose(np.ones(len(self.rows), bool))

    def scorer(self) -> Scorer:
        """The chosen head, fitted to all the examples and calibrated."""
        return fit_head(self.chosen.head, self._examples).scaled(self.chosen.sharpness)

    @cached_property
    def correct(self) -> np.ndarray:
        """Each fold is judged by the head that the others choose, so no luck is picked."""
        correct = np.empty(len(self.rows), bool)
        for fold in np.unique(self.folds):
            held = self.folds == fold
            correct[held] = (self._choose(~held).predicted == self.labels)[held]
        return correct

    @property
    def accuracy(self) -> float:
        return float(np.average(self.correct, weights=self.weights))

    @property
    def balanced_accuracy(self) -> float:
        return float(np.average(self.correct, weights=self._balanced))

    @property
    def interval(self) -> tuple[float, float]:
        """Clopper and Pearson's 95% interval, which stays wide when no error was seen."""
        right, wrong = self.weights[self.correct].sum(), self.weights[~self.correct].sum()
        low = betaincinv(right, wrong + 1, 0.025) if right else 0
        return float(low), float(betaincinv(right + 1, wrong, 0.975) if wrong else 1)

    def familiarity(self) -> np.ndarray:
        found = np.empty(len(self.rows))
        for fold in np.unique(self.folds):
            held = self.folds == fold
            unit, _ = self._examples.clean(self.rows[held])
            found[held] = familiarity(unit, self._without(fold).centres())
        return found

    @cached_property
    def _balanced(self) -> np.ndarray:
        return self.weights / np.bincount(self.labels, self.weights)[self.labels]

    def _without(self, fold: int) -> Examples:
        return self._examples.take(self._all_folds != fold)

    def _try(self, head: Head) -> Trial:
        if not len(self.rows):
            return Trial(head, USUAL_SHARPNESS, self.labels, *np.empty((3, 0)))
        logits = np.empty((len(self.rows), len(self._examples.sizes)), np.float32)
        for fold in np.unique(self.folds):
            held, scorer = self.folds == fold, fit_head(head, self._without(fold))
            logits[held] = scorer.logits(*self._examples.clean(self.rows[held]))
        sharpness = fit_sharpness(logits, self.labels, self.weights)
        chances = softmax(sharpness * logits, axis=1)
        belief = chances[np.arange(len(chances)), self.labels]
        loss = np.einsum("nc,nc->n", chances, chances) - 2 * belief + 1
        return Trial(head, sharpness, logits.argmax(1), chances.max(1), belief, loss)

    def _choose(self, among: np.ndarray) -> Trial:
        """The first head, unless another beats it by two standard errors. Classes count alike."""
        first = self.trials[0]
        if not among.any():
            return first
        shares = self._balanced[among] / self._balanced[among].sum()

        def sure_gain(trial: Trial) -> float:
            gains = (first.loss - trial.loss)[among]
            mean = shares @ gains
            variance = (shares**2 / self.weights[among]) @ (gains - mean) ** 2
            return mean - 2 * variance**0.5

        return max(self.trials, key=sure_gain)
