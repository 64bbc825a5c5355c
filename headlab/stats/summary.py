"""All that the statistics need of one head's run, gathered in one pass over the episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headlab.episodes.sampling import Episodes
from headlab.evaluation.record import Record

CALIBRATION_BINS = 15
CONFUSED_PAIRS = 10
ROWS_AT_ONCE = 2**21


@dataclass
class Summary:
    """`by_class`, `confusions` and `calibration` are of the answers that the record kept."""

    accuracy: np.ndarray  # [episodes], percent
    auroc: np.ndarray  # [episodes], or empty
    class_sums: np.ndarray  # [classes]: the sum of `accuracy` over the episodes that hold each
    class_counts: np.ndarray  # [classes]: how many those are
    by_class: np.ndarray  # [2, classes]: queries answered rightly, and queries asked
    confusions: np.ndarray  # [pairs, 4]: a class, what it was taken for, how often, out of
    calibration: np.ndarray  # [3, bins]: queries, their summed confidence, those right; or empty
    first_predictions: np.ndarray  # [queries], of episode 0
    seconds: float
    prepare_seconds: float = 0.0
    choices: str | None = None  # what the head chose on validation
    training_curve: list[dict[str, Any]] = field(default_factory=list)

    def mistakes(self, names: Sequence[str]) -> list[tuple[str, str, int, float]]:
        """Each confusion by name, with its count, and its percent when both classes are present."""
        found = [
            (names[real], names[mistaken], times, 100 * times / chances)
            for real, mistaken, times, chances in self.confusions.tolist()
        ]
        return sorted(found, key=lambda mistake: -mistake[3])

    @property
    def calibration_error(self) -> float:
        """The mean gap between confidence and accuracy, in percent; NaN for mere ranks."""
        if not self.calibration.size:
            return np.nan
        queries, confidence, right = self.calibration
        return float(100 * np.abs(confidence - right).sum() / queries.sum())


def summarise(records: Sequence[Record], episodes: Episodes) -> list[Summary]:
    """A summary of each record. They are of the same episodes, which are drawn once for all."""
    if not records:
        return []
    sums, counts = class_totals([record.accuracy for record in records], episodes)
    answers = _Answers(episodes, len(records[0].predictions))
    return [
        Summary(
            record.accuracy,
            record.auroc,
            class_sums,
            counts,
            *answers.mark(record),
            record.predictions[0].copy(),
            record.seconds,
        )
        for record, class_sums in zip(records, sums, strict=True)
    ]


def class_totals(values: Sequence[np.ndarray], episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """For each class, the sums of `values` over its episodes, and the number of those."""
    bins = len(episodes.features.class_names) + 1  # the first takes the padding
    sums, counts = np.zeros((len(values), bins)), np.zeros(bins, np.int64)
    step = max(1, ROWS_AT_ONCE // (episodes.shape.supports + episodes.shape.query_rows))
    for start in range(0, len(episodes), step):
        classes = episodes.draw(start, start + step).classes
        places = classes.ravel() + 1
        counts += np.bincount(places, minlength=bins)
        for total, series in zip(sums, values, strict=True):
            total += np.bincount(
                places, series[start : start + step].repeat(classes.shape[1]), bins
            )
    return sums[:, 1:], counts[1:]


class _Answers:
    """The right answers to the first `count` episodes."""

    def __init__(self, episodes: Episodes, count: int) -> None:
        draw = episodes.draw(0, count)
        self.labels, self.size = draw.query_labels, len(episodes.features.class_names)
        self.offered = np.where(
            np.arange(draw.classes.shape[1]) < draw.ways[:, None], draw.classes, -1
        )
        self.known = self.labels >= 0
        # A label, plus its episode's offset, is a place in `offered`.
        self.offsets = np.arange(count)[:, None] * self.offered.shape[1]
        self.truth = self.offered.ravel()[self.labels + self.offsets]
        self.asked = np.bincount(self.truth[self.known], minlength=self.size)
        places = (self.labels + self.offsets)[self.known]
        self.asked_of = np.bincount(places, minlength=self.offered.size).reshape(count, -1)

    def mark(self, record: Record) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        right = record.predictions == self.labels
        wrong = np.flatnonzero(self.known & ~right)
        truth = self.truth.ravel()[wrong].astype(np.int64)
        chosen = self.offered.ravel()[(record.predictions + self.offsets).ravel()[wrong]]
        by_class = np.stack([self.asked - np.bincount(truth, minlength=self.size), self.asked])
        return by_class, self._confusions(truth, chosen), self._calibration(record, right)

    def _confusions(self, truth: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        pairs, times = np.unique(truth * self.size + chosen, return_counts=True)
        rows = []
        for place in np.argsort(-times, kind="stable")[:CONFUSED_PAIRS]:
            real, mistaken = divmod(pairs[place], self.size)
            with_rival = np.flatnonzero(self.offered == mistaken) // self.offered.shape[1]
            chances = self.asked_of[with_rival][self.offered[with_rival] == real].sum()
            rows.append([real, mistaken, times[place], chances])
        return np.array(rows, np.int64).reshape(-1, 4)

    def _calibration(self, record: Record, right: np.ndarray) -> np.ndarray:
        if not len(record.confidence):
            return np.empty((3, 0))
        confidence, right = record.confidence[self.known], right[self.known]
        bins = (confidence * CALIBRATION_BINS).astype(np.intp).clip(0, CALIBRATION_BINS - 1)
        weights = None, confidence, right
        return np.stack([np.bincount(bins, weight, CALIBRATION_BINS) for weight in weights])
