"""The Numba heads and the sampler beside their baselines: python -m benchmarks.heads STORE"""

import tempfile
from pathlib import Path

import click
import numpy as np
from tabulate import tabulate

import headlab
from benchmarks.baselines import baseline, numpy_sampling, ready_drawn
from benchmarks.floors import floor
from benchmarks.timing import command, machine, seconds
from headlab.evaluation.result import evaluate_all

HEADS = ("lr", "lr-aug", "svm", "svm-aug", "nn", "proto", "cosine")
EPISODES = 10_000


def time_heads(store: str, budget: float) -> str:
    features, rows, loops = headlab.load(store), [], 0.0
    for shots in (1, 5):
        episodes = ready_drawn(headlab.sample_episodes(features, shots=shots, episodes=EPISODES))
        ours = seconds(lambda shots=shots: headlab.sample_episodes(features, shots=shots).query, 9)
        theirs = EPISODES * numpy_sampling(episodes, budget / 2)
        rows.append(["sampling", shots, ours, "NumPy loop", theirs, theirs / ours])
        for head in HEADS:
            ours = seconds(lambda head=head, episodes=episodes: headlab.evaluate(head, episodes))
            name, pace = baseline(head, episodes, budget)
            loops += EPISODES * pace
            theirs = EPISODES * pace
            rows.append([head, shots, ours, name, theirs, theirs / ours, floor(head, episodes)])
        grid = [headlab.as_head("lr", C=c) for c in np.logspace(-2, 3, 10)]
        ours = seconds(lambda grid=grid, episodes=episodes: evaluate_all(grid, episodes), 2)
        theirs = seconds(
            lambda grid=grid, episodes=episodes: [
                headlab.evaluate(head, episodes) for head in grid
            ],
            2,
            False,
        )
        rows.append(
            ["lr, ten values of C", shots, ours, "ten separate runs", theirs, theirs / ours]
        )
    heads = [word for head in HEADS for word in ("--head", head)]
    with tempfile.TemporaryDirectory() as scratch:
        runs = [command("sweep-heads", store, "--out", Path(scratch, run), *heads) for run in "ab"]
    ours, peak = min(runs)
    rows.append(
        [f"sweep-heads, all seven ({peak:.0f} MB)", "1, 5", ours, "the above", loops, loops / ours]
    )
    columns = ["job", "shots", "ours, s", "baseline", "its s", "ratio", "floor, s"]
    return tabulate(rows, columns, "github", floatfmt=("", "", ".3f", "", ".2f", ".1f", ".3f"))


@click.command()
@click.argument("store")
@click.option("--budget", default=2.0, help="Seconds for each baseline, which is then scaled up.")
def main(store: str, budget: float) -> None:
    click.echo(f"{EPISODES:,} 5-way episodes on {machine()}\n\n{time_heads(store, budget)}")


if __name__ == "__main__":
    main()
