"""The loop that scores prepared heads: draw a block, let each head answer it, count."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cache.errors import HeadlabError
from cache.progress import progress
from headlab.contract.compiled import KernelHead
from headlab.contract.head import Head
from headlab.episodes.batch import Batch, batches_of
from headlab.episodes.sampling import Episodes
from headlab.evaluation.record import Record, kept_episodes
from headlab.kernels.tally import tally, top_chances
from headlab.threads import in_threads, thread_count

# Blocks are a power of two up to this. A range that starts on a multiple of it is thus cut into
# the same blocks as the whole run, and gives the same numbers even where rounding follows a block.
MAX_BLOCK = 512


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
    seconds: list[float] = field(default_factory=list)
    failures: list[tuple[int, Exception]] = field(default_factory=list)

    def outcome(self) -> Record | HeadError:
        if not self.failures:
            return self.record
        episode, cause = min(self.failures, key=lambda failure: failure[0])
        return HeadError.of(self.head, f"on episode {episode}", cause)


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
    stop = len(episodes) if stop is None else min(stop, len(episodes))
    kept = kept_episodes(episodes.shape) if kept is None else kept
    entrants = [
        _Entrant(head, Record.blank(episodes.shape, start, stop, kept, head.scores_are != "ranks"))
        for head in heads
    ]
    teams, cores = defaultdict(list), threads or thread_count()
    for entrant in entrants:
        head = entrant.head
        # Tiny episodes need more to a block, which our kernels' answers do not depend on.
        tiny = 2**18 // (episodes.shape.max_ways * episodes.shape.query_rows)
        most = max(MAX_BLOCK, tiny * isinstance(head, KernelHead))
        wanted = min(max(head.block_size(episodes.shape, episodes.features.dim), 1), most)
        workers = cores * head.threads_per_core if head.threadsafe and cores > 1 else 1
        teams[1 << wanted.bit_length() - 1, workers].append(entrant)
    for (block, workers), team in teams.items():
        if len(team) == 1:
            block = max(block, min(block * team[0].head.solo_blocks, MAX_BLOCK))
        if workers > 1:  # a short run of slow episodes should still keep all cores busy
            block = min(block, -(-(stop - start) // workers))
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
        running = [one for one in team if all(at > first for at, _ in one.failures)]
        for places, batch, labels in (
            batches_of(episodes.draw(first, last), *tables) if running else ()
        ):
            batch.has_company = len(running) > 1
            for entrant in running:
                _enter(entrant, batch, labels, first + places, starts.start)
        return last - first

    if threads > 1 and len(starts) > 4:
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


def _enter(
    entrant: _Entrant, batch: Batch, labels: np.ndarray, numbers: np.ndarray, start: int
) -> None:
    """Record one head's answers to one batch, whose episodes have these `numbers`."""
    record, rows = entrant.record, numbers - start
    batch.borrowed.clear()
    started = time.perf_counter()
    try:
        scores = answer(entrant.head, batch)
    except Exception as error:
        place, cause = _first_to_raise(entrant.head, batch) or (0, error)
        entrant.failures.append((numbers[place], cause))
        return
    predictions, tops, record.accuracy[rows], broken = tally(scores, labels)
    if broken >= 0:
        entrant.failures.append((numbers[broken], HeadlabError("its scores hold NaN or infinity.")))
        return
    if len(record.auroc):
        record.auroc[rows] = _auroc(tops, labels >= 0)
    if kept := np.searchsorted(rows, len(record.predictions)):
        record.predictions[rows[:kept], : batch.queries] = predictions[:kept]
        if len(record.confidence):
            logits = entrant.head.scores_are == "logits"
            chances = top_chances(scores[:kept], tops[:kept]) if logits else tops[:kept]
            record.confidence[rows[:kept], : batch.queries] = chances
    entrant.seconds.append(time.perf_counter() - started + sum(batch.borrowed))


def _first_to_raise(head: Head, batch: Batch) -> tuple[int, Exception] | None:
    for place in range(len(batch)):
        try:
            answer(head, batch.select(slice(place, place + 1)))
        except Exception as error:
            return place, error
    return None


def _auroc(tops: np.ndarray, known: np.ndarray) -> np.ndarray:
    """By the Mann-Whitney statistic, with a tie counting half."""
    from scipy.stats import rankdata

    positives, negatives = known.sum(1), (~known).sum(1)
    wins = (rankdata(tops, axis=1) * known).sum(1) - positives * (positives + 1) / 2
    return 100 * wins / (positives * negatives)
