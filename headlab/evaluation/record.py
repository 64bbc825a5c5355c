"""What is kept of one head's answers on a range of episodes."""

from dataclasses import dataclass

import numpy as np

from cache.draws.sampler import Shape
from headlab.kernels.tally import Tally

KEPT_ANSWERS = 1_000_000


@dataclass
class Record:
    """Plain arrays with a row for each episode; the last two only for the first few of a run."""

    accuracy: np.ndarray  # percent, over the queries of the episode's own classes
    auroc: np.ndarray  # percent, of the top score as a sign of a known class; empty if all are
    predictions: np.ndarray  # [kept, Q], padded with -1
    confidence: np.ndarray  # [kept, Q], the chance given to the prediction; empty for mere ranks
    seconds: float = 0.0  # what scoring would take with no other head to share work with

    @classmethod
    def blank(cls, shape: Shape, start: int, stop: int, kept: int, chances: bool) -> "Record":
        """For episodes `start` to `stop` - 1, with the answers of those before `kept`."""
        answers = max(0, min(stop, kept) - start)
        return cls(
            np.empty(stop - start),
            np.empty((stop - start) * bool(shape.open_ways)),
            np.full((answers, shape.query_rows), -1, np.int16),
            np.zeros((answers * chances, shape.query_rows), np.float32),
        )

    def fill(self, rows: np.ndarray, counted: Tally, labels: np.ndarray) -> None:
        """Enter a batch's tally at `rows`, which ascend."""
        self.accuracy[rows] = counted.accuracy
        if len(self.auroc):
            self.auroc[rows] = _auroc(counted.tops, labels >= 0)
        kept, queries = np.searchsorted(rows, len(self.predictions)), labels.shape[1]
        self.predictions[rows[:kept], :queries] = counted.predictions[:kept]
        if len(self.confidence):
            chances = counted.chances if len(counted.chances) else counted.tops
            self.confidence[rows[:kept], :queries] = chances[:kept]

    @classmethod
    def join(cls, parts: "list[Record]") -> "Record":
        """The records of consecutive ranges as one."""
        names = ("accuracy", "auroc", "predictions", "confidence")
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return cls(**arrays, seconds=sum(part.seconds for part in parts))


def kept_episodes(shape: Shape) -> int:
    """How many episodes' answers are kept, so that memory does not grow with a long run."""
    return max(1, KEPT_ANSWERS // shape.query_rows)


def _auroc(tops: np.ndarray, known: np.ndarray) -> np.ndarray:
    """By the Mann-Whitney statistic, with a tie counting half."""
    from scipy.stats import rankdata

    positives, negatives = known.sum(1), (~known).sum(1)
    wins = (rankdata(tops, axis=1) * known).sum(1) - positives * (positives + 1) / 2
    return 100 * wins / (positives * negatives)
