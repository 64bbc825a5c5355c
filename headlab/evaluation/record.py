"""What is kept of one head's answers on a range of episodes."""

from dataclasses import dataclass

import numpy as np

from cache.draws.sampler import Shape

KEPT_ANSWERS = 1_000_000


@dataclass
class Record:
    """Plain arrays with a row for each episode; the last two only for the first few of a run."""

    accuracy: np.ndarray  # percent, over the queries of the episode's own classes
    auroc: (
        np.ndarray
    )  # percent, of the top score as a sign of a known class; empty if all are known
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

    @classmethod
    def join(cls, parts: "list[Record]") -> "Record":
        """The records of consecutive ranges as one."""
        names = ("accuracy", "auroc", "predictions", "confidence")
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return cls(**arrays, seconds=sum(part.seconds for part in parts))


def kept_episodes(shape: Shape) -> int:
    """How many episodes' answers are kept, so that memory does not grow with a long run."""
    return max(1, KEPT_ANSWERS // shape.query_rows)
