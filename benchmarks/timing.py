"""What the benchmarks share: a stopwatch, and a line that says where it ran."""

import itertools
import math
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from headlab.threads import thread_count

CLI = Path(__file__).parents[1] / "cli.py"


def seconds(work: Callable[[], object], trials: int = 3, warm_up: bool = True) -> float:
    """The quickest of some trials."""
    if warm_up:
        work()
    times = []
    for _ in range(trials):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def pace(run: Callable[[int], object], most: int, budget: float, least: int = 1) -> float:
    """The best seconds for one item of `run(count)`, in about `budget` seconds of trials.

    The count grows towards `most` for as long as a trial takes little of the budget.
    """
    count, best, end = min(least, most), math.inf, time.perf_counter() + budget
    for trial in itertools.count(1):
        elapsed = seconds(partial(run, count), trials=1, warm_up=False)
        best = min(best, elapsed / count)
        if time.perf_counter() > end and (trial > 2 or elapsed > 3):
            break
        count = min(most, max(count, int(count * budget / 4 / elapsed)))
    return best


# A child's peak memory starts at its parent's, so a small process of its own starts and weighs it.
_WEIGH = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def process(*words: object, **settings) -> tuple[float, float]:
    """The seconds and peak megabytes of Python with these arguments."""
    line = [sys.executable, "-c", _WEIGH, sys.executable, *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, **settings)
    if done.returncode:
        raise RuntimeError(done.stderr)
    elapsed, peak = map(float, done.stdout.split())
    return elapsed, peak / (1e6 if sys.platform == "darwin" else 1e3)


def command(*words: object, **settings) -> tuple[float, float]:
    return process(CLI, *words, **settings)


def sweep(store: object, heads: Sequence[str], *words: object, **settings) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        named = [word for head in heads for word in ("--head", head)]
        return command("sweep-heads", store, "--out", out, *named, *words, **settings)


def machine() -> str:
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("numba", "numpy", "scikit-learn", "torch")
    )
    cores = f"{thread_count()} {platform.machine()} cores"
    return f"{cores}, Python {platform.python_version()}, {libraries}"
