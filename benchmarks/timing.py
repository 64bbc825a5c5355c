"""What the benchmarks share: a stopwatch, and a line that says where it ran."""

import platform
import subprocess
import sys
import time
from collections.abc import Callable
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


# A child's peak memory starts at its parent's, so a small process of its own starts and weighs it.
_WEIGH = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def command(*words: object, **settings) -> tuple[float, float]:
    """The seconds and peak megabytes of one `cli.py` command, as a whole process."""
    line = [sys.executable, "-c", _WEIGH, sys.executable, str(CLI), *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, **settings)
    if done.returncode:
        raise RuntimeError(done.stderr)
    elapsed, peak = map(float, done.stdout.split())
    return elapsed, peak / (1e6 if sys.platform == "darwin" else 1e3)


def machine() -> str:
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("numba", "numpy", "scikit-learn", "torch")
    )
    cores = f"{thread_count()} {platform.machine()} cores"
    return f"{cores}, Python {platform.python_version()}, {libraries}"
