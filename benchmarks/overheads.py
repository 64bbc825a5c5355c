"""Start-up, loading, long runs and users' heads: python -m benchmarks.overheads STORE"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from tabulate import tabulate

import headlab
from benchmarks.heads import HEADS
from benchmarks.timing import command, machine, seconds, sweep
from cache.layout import Items, Provenance
from cache.writer import BlockWriter, writing
from examples.function_head import centred
from headlab.evaluation.preparing import prepare
from headlab.evaluation.scoring import score

Row = tuple[str, float, str, float]
TIERED = {"train": (351, 448_695), "val": (97, 124_261), "test": (160, 206_209)}


def starting(store: str, scratch: Path) -> Iterator[Row]:
    yield "--help, s", min(command("--help")[0] for _ in range(3)), "", np.nan
    own_cache = {"env": os.environ | {"NUMBA_CACHE_DIR": str(scratch / "numba")}}
    cold, warm = (sweep(store, HEADS, "--episodes", 100, **own_cache)[0] for _ in range(2))
    yield "first sweep of seven heads, 100 episodes, s", cold, "the second", warm


def loading(store: str, scratch: Path) -> Iterator[Row]:
    for split in ("test", "train"):
        features = headlab.load(store, split)
        np.save(path := scratch / "features.npy", features.embeddings)
        ours = seconds(lambda split=split: headlab.load(store, split), 20)
        theirs = seconds(lambda path=path: np.load(path), 20)
        yield f"load {len(features):,} x {features.dim}, ms", 1e3 * ours, "np.load", 1e3 * theirs


def own_heads(store: str, scratch: Path) -> Iterator[Row]:
    features = headlab.load(store)
    for shots in (1, 5):
        episodes = headlab.sample_episodes(features, shots=shots, episodes=2000)
        arrays = (
            features.embeddings[episodes.support],
            episodes.support_labels,
            features.embeddings[episodes.query],
        )
        bare = seconds(
            lambda arrays=arrays: [
                centred(*episode).argmax(1) for episode in zip(*arrays, strict=True)
            ]
        )
        ours = seconds(lambda episodes=episodes: headlab.evaluate(centred, episodes))
        yield f"a per-episode function, {shots}-shot, s", ours, "bare loop, ready gathered", bare
    episodes = headlab.sample_episodes(features, shots=5, episodes=1500)
    ready = [prepare(headlab.as_head("sklearn-lr"), episodes)]
    every, one = (seconds(lambda n=n: score(ready, episodes, threads=n), 1) for n in (None, 1))
    yield "sklearn-lr on all cores, s", every, "on one", one


def long_run(store: str, scratch: Path) -> Iterator[Row]:
    heads = ("cosine", "lr")
    short, long = (
        sweep(store, heads, "--shots", 1, "--episodes", count) for count in (10**4, 10**6)
    )
    yield "a million episodes of cosine and lr, s", long[0], "ten thousand", short[0]
    yield "the same, peak MB", long[1], "ten thousand", short[1]


def large_store(store: str, scratch: Path) -> Iterator[Row]:
    """Made-up features in tieredImageNet's sizes."""
    splits, dim, random = {}, 640, np.random.default_rng(0)
    for split, (classes, images) in TIERED.items():
        names = [f"{split} {label}" for label in range(classes)]
        splits[split] = Items(
            [f"{split}/{row}" for row in range(images)], np.arange(images) % classes, names
        )
    centres = random.standard_normal((351, dim), np.float32) / 4
    with writing(
        path := scratch / "large.zarr", splits, views=1, dim=dim, provenance=Provenance("", "", "")
    ) as blocks:
        noise = random.standard_normal((blocks[0].stop, dim), np.float32)
        for block in blocks:
            labels = splits[block.split].labels[block.rows]
            BlockWriter(path).write(block, (centres[labels] + noise[: len(labels)])[None])
    for heads, needed in ((("cosine", "lr", "svm"), ["test"]), (("auto", "simpleshot"), TIERED)):
        size = sum(TIERED[split][1] for split in needed) * dim * 4 / 1e6
        yield (
            f"{', '.join(heads)} on 779,165 x 640, peak MB",
            sweep(path, heads)[1],
            "the views needed",
            size,
        )


JOBS = {job.__name__: job for job in (starting, loading, own_heads, long_run, large_store)}


@click.command()
@click.argument("store")
@click.option("--only", type=click.Choice(list(JOBS)), multiple=True, default=list(JOBS))
def main(store: str, only: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            (*row, row[1] / row[3]) for name in only for row in JOBS[name](store, Path(scratch))
        ]
    table = tabulate(rows, ["job", "ours", "beside", "that", "ratio"], "github", floatfmt=".2f")
    click.echo(f"On {machine()}\n\n{table.replace('nan', '   ')}")


if __name__ == "__main__":
    main()
