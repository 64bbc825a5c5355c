"""The loop that scores prepared heads: draw a block, let each head answer it, count."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cache.errors import HeadlabError
from cache.memory import recycle_arrays
from cache.progress import progress
from headlab.contract.head import Head
from headlab.episodes.batch import Batch, batches_of
from headlab.episodes.sampling import Episodes
from headlab.evaluation.record import Record, kept_episodes
from headlab.kernels.tally import tally
from headlab.threads import in_threads, thread_count

# Blocks are a power of two up to this. A range that starts on a multiple of it is thus cut into
# the same blocks as the whole run, and gives the same numbers even where rounding follows a block,
# as torch's does. Heads that run in threads get smaller blocks in a short run, so theirs must not.
MAX_BLOCK = 1024


class HeadError(HeadlabError):
    """A head raised, or gave an answer that cannot be scored."""

    @classmethod
    def of(cls, head: Head, when: str, cause: Exception) -> "HeadError":
        kind = "" if isinstance(cause, HeadlabError) else f"{type(cause).__name__}: "
        error = cls(f"{head.label} failed {when}: {kind}{cause}")
        error.__cause__ = cause
        return error


@dataclass
class _Entrant:
    head: Head
    record: Record
    start: int  # the number of the record's first episode
    seconds: list[float] = field(default_factory=list)
    failures: list[tuple[int, Exception]] = field(default_factory=list)

    def enter(self, batch: Batch, labels: np.ndarray, numbers: np.ndarray) -> None:
        """Record the head's answers to one batch, whose episodes have these `numbers`."""
        batch.borrowed.clear()
        started = time.perf_counter()
        try:
            scores = answer(self.head, batch)
        except Exception as error:
            place, cause = _first_to_raise(self.head, batch) or (0, error)
            self.failures.append((numbers[place], cause))
            return
        counted = tally(scores, labels, self.head.scores_are == "logits")
        for number in numbers[np.isnan(counted.accuracy)][:1]:
            self.failures.append((number, HeadlabError("its scores hold NaN or infinity.")))
            return
        self.record.fill(numbers - self.start, counted, labels)
        self.seconds.append(time.perf_counter() - started + sum(batch.borrowed))

    def outcome(self) -> Record | HeadError:
        if not self.failures:
            return self.record
        episode, cause = min(self.failures, key=lambda failure: failure[0])
        return HeadError.of(self.head, f"on episode {episode}", cause)


def block_of(head: Head, episodes: Episodes) -> int:
    """How many episodes the head is handed at once. Heads that agree on it share their work."""
    wanted = min(max(head.block_size(episodes.shape, episodes.features.dim), 1), MAX_BLOCK)
    return 1 << wanted.bit_length() - 1


def score(
    heads: Sequence[Head],
    episodes: Episodes,
    start: int = 0,
    stop: int | None = None,
    *,
    kept: int | None = None,
    threads: int | None = None,
) -> list[Record | HeadError]:
    """Score prepared heads on episodes `start` to `stop` - 1. One that fails spoils no other."""
    recycle_arrays()
    stop = len(episodes) if stop is None else min(stop, len(episodes))
    kept = kept_episodes(episodes.shape) if kept is None else kept
    entrants, teams, cores = [], defaultdict(list), threads or thread_count()
    for head in heads:
        record = Record.blank(episodes.shape, start, stop, kept, head.scores_are != "ranks")
        entrants.append(_Entrant(head, record, start))
        workers = cores * head.threads_per_core if head.threadsafe and cores > 1 else 1
        teams[block_of(head, episodes), workers].append(entrants[-1])
    for (block, workers), team in teams.items():
        if workers > 1:  # a short run should still keep all cores busy to its end
            block = min(block, -(-(stop - start) // (4 * workers)))
        _run(team, episodes, range(start, stop, block), workers)
    return [entrant.outcome() for entrant in entrants]


def answer(head: Head, batch: Batch) -> np.ndarray:
    """The head's scores, checked for shape."""
    scores = np.asarray(head.scores(batch))
    expected = (len(batch), batch.queries, batch.ways)
    if scores.shape != expected or scores.dtype.kind not in "fiub":
        got = scores.shape[1:] if scores.shape[:1] == expected[:1] else scores.shape
        raise HeadlabError(
            f"expected scores of shape [queries, ways] = {list(expected[1:])} for each episode, "
            f"but got {scores.dtype} of shape {list(got)}."
        )
    return scores


def _run(team: list[_Entrant], episodes: Episodes, starts: range, threads: int) -> None:
    tables = episodes.features.table, episodes.query_features.table

    def run_block(first: int) -> int:
        last = min(first + starts.step, starts.stop)
        if running := [one for one in team if all(at > first for at, _ in one.failures)]:
            for places, batch, labels in batches_of(episodes.draw(first, last), *tables):
                batch.has_company = len(running) > 1
                for entrant in running:
                    entrant.enter(batch, labels, first + places)
        return last - first

    if threads > 1 and starts.stop - starts.start >= 100:
        # Compiling, and reading views, happen on first use. They are not a head's time.
        _, batch, _ = next(batches_of(episodes.draw(starts.start, starts.start + 1), *tables))
        for entrant in team:
            _first_to_raise(entrant.head, batch)
    names = team[0].head.label + (f" and {len(team) - 1} more" if team[1:] else "")
    what = f"{names}, {episodes.protocol}"
    with progress(what=what, unit="episodes", total=starts.stop - starts.start) as bar:
        for done in in_threads(run_block, starts, threads):
            bar.update(done)
    for entrant in team:
        entrant.record.seconds = sum(entrant.seconds) / min(threads, len(starts))


def _first_to_raise(head: Head, batch: Batch) -> tuple[int, Exception] | None:
    for place in range(len(batch)):
        try:
            answer(head, batch.select(slice(place, place + 1)))
        except Exception as error:
            return place, error
    return None
