"""`sweep-heads` beside the usual script, both as whole processes: python -m benchmarks.processes"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from tabulate import tabulate

import headlab
from benchmarks import usual
from benchmarks.baselines import our_pace, sampling_pace, sklearn_pace, torch_pace
from benchmarks.floors import floor
from benchmarks.made_up import made_up_features
from benchmarks.timing import command, machine, process, sweep

# dimensions, ways, shots, episodes
RUNS = (
    (64, 2, 1, 100),
    (384, 20, 5, 100),
    (2048, 10, 20, 100),
    (256, 100, 100, 10),
    (640, 100, 1, 1000),
    (64, 2, 1, 1_000_000),
    (640, 5, 1, 1_000_000),
)
HEADS = ("proto", "lr", "svm")
BUDGET = 0.5


def usual_seconds(head: str, episodes: headlab.Episodes, arrays: Path) -> float:
    """The script runs for about a second, and the rest of its episodes are added at that pace."""
    if head in usual.BY_TORCH:
        (each, block), environment = torch_pace(head, episodes, BUDGET), os.environ
    else:
        each, block = sklearn_pace(head, episodes, BUDGET, 0), 0
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    each += sampling_pace(episodes, BUDGET / 4)
    count, shape = int(np.clip(1 / each, 1, len(episodes))), episodes.shape
    words = "-m", "benchmarks.usual", arrays, head, shape.ways, shape.shots, count, block
    return process(*words, env=environment)[0] + (len(episodes) - count) * each


def time_run(dim: int, ways: int, shots: int, count: int, scratch: Path) -> Iterator[str]:
    features = made_up_features(dim, max(20, ways), shots + 30)
    arrays, store = scratch / "features.npz", scratch / "features.zarr"
    np.savez(arrays, features=features.embeddings, labels=features.labels)
    command("import-features", arrays, "--out", store, "--overwrite")
    episodes = headlab.sample_episodes(features, ways, shots, episodes=count)
    for head in HEADS:
        our_pace(head, episodes, 0)  # so that the process finds its kernels compiled
        ours = sweep(store, [head], "--ways", ways, "--shots", shots, "--episodes", count)[0]
        theirs = usual_seconds(head, episodes, arrays)
        yield f"{ours:.1f} / {theirs:.1f} = {theirs / ours:.1f}x ({floor(head, episodes):.2f})"


@click.command()
def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = [[*run, *time_run(*run, Path(scratch))] for run in RUNS]
    click.echo(f"Our seconds / the script's (and the floor's) on {machine()}")
    click.echo("Past its first second of work, the script's time is scaled up.\n")
    click.echo(tabulate(rows, ["dim", "ways", "shots", "episodes", *HEADS], "github"))


if __name__ == "__main__":
    main()
