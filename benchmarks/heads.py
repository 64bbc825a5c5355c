"""The Numba heads and the sampler beside their baselines: python -m benchmarks.heads STORE"""

from collections.abc import Iterator
from functools import partial

import click
import numpy as np
from tabulate import tabulate

import headlab
from benchmarks.baselines import baseline, ready_drawn, sampling_pace
from benchmarks.floors import floor
from benchmarks.timing import machine, seconds, sweep
from headlab.evaluation.result import evaluate_all

HEADS = ("lr", "lr-aug", "svm", "svm-aug", "nn", "proto", "cosine")
EPISODES = 10_000


def time_shots(features: headlab.Features, shots: int, budget: float) -> Iterator[list]:
    sample = partial(headlab.sample_episodes, features, shots=shots, episodes=EPISODES)
    episodes = ready_drawn(sample(), EPISODES)

    def row(job: str, ours: float, beside: str, theirs: float, *floor: float) -> list:
        return [job, shots, ours, beside, theirs, theirs / ours, *floor]

    theirs = EPISODES * sampling_pace(episodes, budget / 2)
    yield row("sampling", seconds(lambda: sample().query, 9), "NumPy loop", theirs)
    for head in HEADS:
        ours = seconds(partial(headlab.evaluate, head, episodes))
        name, pace = baseline(head, episodes, budget)
        yield row(head, ours, name, EPISODES * pace, floor(head, episodes))
    grid = [headlab.as_head("lr", C=c) for c in np.logspace(-2, 3, 10)]
    ours = seconds(lambda: evaluate_all(grid, episodes), 2)
    theirs = seconds(lambda: [headlab.evaluate(head, episodes) for head in grid], 2, False)
    yield row("lr, ten values of C", ours, "ten separate runs", theirs)


def time_heads(store: str, budget: float) -> str:
    features = headlab.load(store)
    rows = [row for shots in (1, 5) for row in time_shots(features, shots, budget)]
    loops = sum(row[4] for row in rows if row[0] in HEADS)
    ours, peak = min(sweep(store, HEADS) for _ in range(2))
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
