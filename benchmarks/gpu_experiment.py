"""The GPU tests, the speed comparison, and the hypernetwork paper's whole CIFAR-FS experiment.

    python -m benchmarks.gpu_experiment DATA --out DIR [--minutes 9] [--miniature]

Each call works for at most --minutes. It exits with 75 while there is more to do, and the same
command then goes on. --miniature runs every piece at a tiny size on the CPU.
"""

import argparse
import csv
import shlex
import subprocess
import sys
import time
from operator import itemgetter
from pathlib import Path
from typing import Any

from tabulate import tabulate

from cache.errors import HeadlabError
from cache.files import owning, read_versioned, write_json

REPOSITORY = Path(__file__).parents[1]
FORMAT, MARKER = "headlab GPU experiment", "experiment.json"
MORE_TO_DO = 75
H100_SECONDS = 300
PUBLISHED = {("cosine", "1"): 73.2, ("cosine", "5"): 87.2}
PUBLISHED |= {("hypernet", "1"): 74.4, ("hypernet", "5"): 87.5}


def pieces(data: Path, out: Path, miniature: bool) -> dict[str, list[object]]:
    """Python's arguments for each piece, in order."""
    device = ["--device", "cpu" if miniature else "cuda"]
    network, store = out / "resnet12.network", out / "resnet12.zarr"
    measure = ["-m", "benchmarks.stage_one"]
    full: dict[str, list[object]] = {
        "tests": ["-m", "pytest", "-q", "-m", "not gpu" if miniature else "gpu"],
        "speed": [*measure, "speed", data, *device],
        "train": ["cli.py", "train", data, "--backbone", "resnet12", "--out", network, *device],
        "extract": ["cli.py", "extract", data, "--backbone", network, "--out", store, *device],
        "sweep": ["cli.py", "sweep-heads", store, "--out", out / "results", *device],
        "precision": [*measure, "precision", data, "--backbone", network, "--views", 5, *device],
    }
    smaller = {
        "tests": "tests/backbone/test_gpu.py",
        "speed": "--networks conv4 --batch-size 4 --seconds 0.05",
        "train": "--steps 4 --batch-size 4 --image-size 16",
        "extract": "--views 1",
        "sweep": "--episodes 50 --head cosine --head lr-aug --head hypernet:steps=2",
        "precision": "--views 0",
    }
    return {
        name: words + (smaller[name].split() if miniature else []) for name, words in full.items()
    }


def run_piece(words: list[object], log: Path, seconds: float) -> bool:
    """Whether the piece ended in time. One that is stopped resumes from its own checkpoints."""
    command = [sys.executable, *map(str, words)]
    print(f"{shlex.join(command)} > {log}", flush=True)
    with log.open("w", encoding="utf-8") as output:
        try:
            subprocess.run(command, cwd=REPOSITORY, stdout=output, timeout=seconds, check=True)
        except subprocess.TimeoutExpired:
            return False
        except subprocess.CalledProcessError as failure:
            raise HeadlabError(
                f"That failed with status {failure.returncode}; see {log}."
            ) from None
    return True


def summary(out: Path, seconds: dict[str, float]) -> str:
    with (out / "results" / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = map(itemgetter("head", "shots", "accuracy", "ci95"), csv.DictReader(file))
        rows = [[*cell, PUBLISHED.get(cell[:2])] for cell in cells]
    logs = [(out / f"{name}.txt").read_text("utf-8") for name in ("tests", "speed", "precision")]
    training = f"Training took {seconds['train']:.0f} s; on an H100 the target is {H100_SECONDS}."
    table = tabulate(rows, ["head", "shots", "accuracy", "95%", "published"], floatfmt=".2f")
    return "\n".join([*logs, training, "", table])


def experiment(data: Path, out: Path, minutes: float, miniature: bool) -> int:
    deadline = time.monotonic() + 60 * minutes
    request = {"format": FORMAT, "format_version": 1, "data": str(data), "miniature": miniature}
    with owning(out, MARKER, FORMAT):
        begun = (out / MARKER).exists()
        state: dict[str, Any] = (
            read_versioned(out / MARKER, FORMAT, 1)
            if begun
            else request | {"done": [], "seconds": {}}
        )
        if state | request != state:
            raise HeadlabError(f"{out} holds an experiment on other data or of another size.")
        write_json(out / MARKER, state)
        for name, words in pieces(data, out, miniature).items():
            if name in state["done"]:
                continue
            start = time.monotonic()
            finished = run_piece(words, out / f"{name}.txt", max(deadline - start, 0))
            state["seconds"][name] = state["seconds"].get(name, 0) + time.monotonic() - start
            state["done"] += [name] if finished else []
            write_json(out / MARKER, state)
            if not finished:
                print(f"Out of time in {name}. Run the same command again to go on.")
                return MORE_TO_DO
        print(summary(out, state["seconds"]))
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="CIFAR-FS, in any of its forms")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--miniature", action="store_true")
    given = parser.parse_args()
    try:
        if not given.miniature:
            from cache.devices import choose_device

            choose_device("cuda")
        data, out = given.data.resolve(), given.out.resolve()
        sys.exit(experiment(data, out, given.minutes, given.miniature))
    except HeadlabError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
