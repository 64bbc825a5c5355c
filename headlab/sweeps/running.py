"""Scoring the cells that are missing: quick heads first, and each kept as soon as it is done."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from cache.progress import progress, say
from headlab.contract.compiled import KernelHead
from headlab.contract.head import Head
from headlab.episodes.sampling import Episodes
from headlab.evaluation.preparing import learns
from headlab.evaluation.record import Record
from headlab.evaluation.result import try_to_prepare
from headlab.evaluation.scoring import HeadError, score
from headlab.stats.summary import summarise
from headlab.sweeps.cells import Cells, KeptCells
from headlab.sweeps.contest import Contest, Job

Scorer = Callable[[Sequence[Head], Episodes], list[Record | HeadError]]
MAX_TEAM = 24
ACCURACIES_AT_ONCE = 8_000_000


def run(
    contests: Sequence[Contest],
    cells: Cells,
    device: str,
    folder: Path | None = None,
    scorer: Scorer = score,
) -> None:
    """`folder` is where heads that train keep their work."""
    jobs = _missing(contests, cells)
    with progress(what="Sweep", unit="heads", total=len(jobs), disable=len(jobs) < 2) as bar:
        for team in _teams(jobs):
            _run_team(team, cells, device, folder, scorer)
            bar.update(len(team))


def _missing(contests: Sequence[Contest], cells: Cells) -> list[Job]:
    jobs, seen = [], set[str]()
    for job in (job for contest in contests for job in contest.jobs()):
        fresh = job.trials.keys() - seen
        seen |= fresh
        job.trials = {
            key: on for key, on in job.trials.items() if key in fresh and key not in cells
        }
        if job.trials:
            jobs.append(job)
    kept = len(seen) - sum(len(job.trials) for job in jobs)
    if kept and isinstance(cells, KeptCells):
        say(f"{kept} of {len(seen)} cells are kept from an earlier sweep.")
    return jobs


def _teams(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Kernel heads go together, since they share work. Any other may be slow, so it goes alone."""
    quick: defaultdict[Episodes, list[Job]] = defaultdict(list)
    slow: list[Job] = []
    for job in jobs:
        shares = isinstance(job.head, KernelHead) and not learns(job.head)
        (quick[job.episodes] if shares else slow).append(job)
    for episodes, alike in quick.items():
        size = max(1, min(MAX_TEAM, ACCURACIES_AT_ONCE // len(episodes)))
        for start in range(0, len(alike), size):
            yield alike[start : start + size]
    for job in sorted(slow, key=lambda job: (learns(job.head), "seed" in job.head.options)):
        yield [job]


def _run_team(
    team: Sequence[Job], cells: Cells, device: str, folder: Path | None, scorer: Scorer
) -> None:
    by_trial: defaultdict[Episodes, list[tuple[str, Head, float]]] = defaultdict(list)
    for job in team:
        started = time.perf_counter()
        ready = try_to_prepare(job.head, job.episodes, device, folder)
        for key, trial in job.trials.items():
            if isinstance(ready, HeadError):
                cells.failures[key] = ready
            else:
                by_trial[trial].append((key, ready, time.perf_counter() - started))
    for trial, entrants in by_trial.items():
        outcomes = scorer([head for _, head, _ in entrants], trial)
        summaries = iter(summarise([one for one in outcomes if isinstance(one, Record)], trial))
        for (key, head, seconds), outcome in zip(entrants, outcomes, strict=True):
            if isinstance(outcome, HeadError):
                cells.failures[key] = outcome
            else:
                cells.keep(key, replace(next(summaries), prepare_seconds=seconds, **_learned(head)))


def _learned(head: Head) -> dict[str, Any]:
    """What a prepared head says of its training and tuning, where it says so as ours do."""
    choices, curve = getattr(head, "choices", None), getattr(head, "training_curve", None)
    points = [point for point in curve if isinstance(point, dict)] if type(curve) is list else []
    return {
        "choices": str(choices) if is_dataclass(choices) else None,
        "training_curve": [
            {str(name): float(value) for name, value in point.items() if isinstance(value, Real)}
            for point in points
        ],
    }
